"""Groups of stages as replicas: how they form, what they say when one lacks, and how requests outlive a stage."""

import contextlib
import itertools
import json
import signal

import psutil
import pytest

import tiny
from harness import Server, run, serve, wait_until
from operations import Authority, Role

EXACT = ("--deterministic", "--speculation", "off", "--moe-cpu-threads", 1, "--num-tokens", 1024)
SPLIT = ("--pipeline-parallel-size", 2)
# Far longer than a test takes to act on its first token.
LONG = {"prompt": "t5 t6 t7", "max_tokens": 1000, "ignore_eos": True, "temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("groups") / "tiny", expert_width=2048)


@pytest.fixture(scope="module")
def expected(model):
    with serve(*EXACT, model=model) as server:
        return server.post("/v1/completions", LONG).json()["choices"][0]["text"]


def text(events):
    return "".join(choice["text"] for event in events for choice in event["choices"])


def groups(health):
    return {group["name"]: (group["status"], group["workers"]) for group in health["groups"]}


def test_devices_form_replicas_and_a_request_outlives_each_stage(model, expected):
    with Role("serve", "--model", model, "--device", "cpu,cpu,cpu,cpu", *SPLIT, *EXACT) as server:
        whole = {"group-0": ("ok", ["worker-0", "worker-1"]), "group-1": ("ok", ["worker-2", "worker-3"])}
        assert groups(server.wait_loaded()) == whole and server.metrics()("groups", health="ok") == 2
        layers = [worker["stage"]["layers"] for worker in server.health()["workers"]]
        assert layers == [{"first": layer, "last": layer} for layer in (0, 1, 0, 1)]

        events, received = server.stream("/v1/completions", LONG), []
        # `/health` lags behind the metrics, so it may still show the request in the group that it has left.
        untouched = {0, 2}

        def busy_group():
            workers = server.health()["workers"]
            return [(first, workers[first : first + 2]) for first in untouched if workers[first]["active_requests"]]

        for moves, stage in enumerate((1, 0), start=1):
            received.extend(itertools.islice(events, 20))
            ((first, group),) = wait_until(busy_group, "the request to run")
            untouched.remove(first)
            psutil.Process(group[stage]["pid"]).kill()
            wait_until(lambda moves=moves: server.metrics()("migrations_total", cause="lost") >= moves, "the move")
        assert text([*received, *events]) == expected
        server.wait_for_health(lambda health: groups(health) == whole, "both groups to be whole again")


def test_stages_that_start_apart_name_what_is_missing_and_resume_after_a_kill_or_a_drain(model, expected):
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler"))
        gateway = stack.enter_context(Server("--scheduler", scheduler.address, role="gateway"))

        def start(stage, *more):
            flags = ("--scheduler", scheduler.address, "--model", model, "--device", "cpu", "--group", "pair")
            return stack.enter_context(Role("worker", *flags, *SPLIT, "--pipeline-stage", stage, *EXACT, *more))

        def expect(words):
            health = gateway.wait_for_health(lambda health: words in (health["reason"] or ""), words)
            ready = gateway.get("/readyz")
            assert ready.status == 503 and words in ready.text
            return health

        first = start(1)
        assert groups(expect("stage 2 of 2 of pair is missing"))["pair"][1][1] is None
        refusal = gateway.post("/v1/completions", LONG)
        assert refusal.status == 503 and "stage 2 of 2 of pair is missing" in refusal.text
        assert "--pipeline-stage 2" in refusal.text and first.probe("/readyz").status == 503

        last = start(2, "--worker-id", "last")
        gateway.wait_for_health(lambda health: health["status"] == "ok", "the group")
        events = gateway.stream("/v1/completions", LONG)
        received = [next(events)]
        last.stop(signal.SIGKILL)
        expect("stage 2 of 2 of pair (last) is missing")
        last = start(2, "--drain-timeout", 600)
        assert text([*received, *events]) == expected

        events = gateway.stream("/v1/completions", LONG)
        received = [next(events)]
        last.process.terminate()
        assert text([*received, *events]) == expected and last.process.wait(60) == 0
        assert [scheduler.metrics()("migrations_total", cause=cause) for cause in ("lost", "drain")] == [1, 0]
        assert [line["worker"] for line in scheduler.lines("a worker is lost")] == ["last"]


def test_a_worker_that_cannot_have_its_place_says_so_itself_and_moves_in_when_that_is_free(model):
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler"))

        def start(name, stage):
            flags = ("--scheduler", scheduler.address, "--model", model, "--device", "cpu", "--worker-id", name)
            return stack.enter_context(Role("worker", *flags, *SPLIT, "--pipeline-stage", stage, *EXACT))

        first, last = start("a", 1), start("b", 2)
        first.wait_readiness('"ok"')
        twins = [start("c", 1), start("d", 2)]
        for twin, words in zip(twins, ("stage 1 of group-0, which a", "stage 2 of group-0, which b"), strict=True):
            ready = twin.wait_readiness(words)
            assert (ready.status, ready.json()["status"]) == (503, "unavailable") and "--group" in ready.text
            assert len(twin.lines(words)) == 1

        last.stop(signal.SIGKILL)
        twins[1].wait_readiness('"ok"')
        scheduler.stop(signal.SIGKILL)
        (loss,) = wait_until(lambda: twins[1].lines("lost the scheduler"), "the loss to be logged")
        assert "{" not in loss["message"], loss


@pytest.mark.parametrize(
    ("odd", "flags", "words", "status"),
    [
        (2, ("--advertise-host", "127.0.0.2"), "stage 2 at 127.0.0.2", "loading"),
        (1, ("--advertise-host", "127.0.0.2"), "stage 1 at 127.0.0.2", "loading"),
        (2, ("--cluster-token", "only-this-stage-has-one"), "that stage asks for a cluster token", "unavailable"),
        (1, ("--cluster-token", "only-this-stage-has-one"), "that stage asks for a cluster token", "unavailable"),
    ],
)
def test_a_group_says_which_stage_cannot_be_reached(model, odd, flags, words, status):
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler"))
        gateway = stack.enter_context(Server("--scheduler", scheduler.address, role="gateway"))
        common = ("--scheduler", scheduler.address, "--model", model, "--device", "cpu", *SPLIT)
        for stage in (1, 2):
            stack.enter_context(Role("worker", *common, "--pipeline-stage", stage, *(flags if stage == odd else ())))
        health = gateway.wait_for_health(lambda health: words in (health["reason"] or ""), words)
        assert "cannot be reached" in health["reason"] and "--advertise-host" in health["remedy"]
        assert health["status"] == status


def test_a_stage_with_a_certificate_for_another_host_is_unavailable_until_that_is_renewed(model, tmp_path):
    authority = Authority(tmp_path / "authority")
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler", *authority.flags("scheduler")))
        joins = ("--scheduler", scheduler.address)
        gateway = stack.enter_context(Server(*joins, *authority.flags("gateway"), role="gateway"))
        flags = [authority.flags(name) for name in ("first", "last")]
        authority.issue("last", "DNS:elsewhere.example")
        common = (*joins, "--model", model, "--device", "cpu", *SPLIT)
        first, last = (
            stack.enter_context(Role("worker", *common, "--pipeline-stage", n, *flags[n - 1])) for n in (1, 2)
        )
        health = gateway.wait_for_health(lambda health: health["status"] == "unavailable", "the refusal")
        assert "stage 2 at 127.0.0.1" in health["reason"] and "certificate is not trusted" in health["reason"]
        assert "names its --advertise-host" in health["remedy"] and len(first.lines("elsewhere.example")) == 1
        assert last.wait_readiness("cannot be reached from stage 1").json()["status"] == "unavailable"

        authority.issue("last")
        gateway.wait_for_health(lambda health: health["status"] == "ok", "the group")
        assert gateway.post("/v1/completions", LONG | {"max_tokens": 4}).status == 200


def test_bench_counts_a_groups_tokens_once(model):
    done = run("bench", "8:8:1", "--rounds", 1, "--json", "--model", model, "--device", "cpu,cpu", *SPLIT, *EXACT)
    report = json.loads(done.stdout)
    assert [worker["stage"]["number"] for worker in report["workers"]] == [1, 2]
    assert report["cases"][0]["undisturbed"]
