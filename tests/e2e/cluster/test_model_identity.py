"""Which model answers: the default stays put, and a reply stays with its weights."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import scripted
import tiny
from harness import Process, wait_until
from scripted import pb

COMPLETIONS = "/v1/completions"
ASK = {"prompt": "Go"}
CLAUDE = {"model": "claude-x", "messages": [{"role": "user", "content": "Go"}], "max_tokens": 99}
# A request that is left to wait for a worker outlasts the test.
LONG_WORKER_WAIT = ("--worker-wait", 3600)


def weights(digest, **fields):
    return scripted.model_metadata(weights_digest=digest, **fields)


def texts(reply):
    assert reply.status == 200, reply.text
    return [choice["text"] for choice in reply.json()["choices"]]


def default(server):
    (name,) = {server.post(COMPLETIONS, ASK).json()["model"], server.post("/v1/messages", CLAUDE).json()["model"]}
    assert server.health()["model"] == name
    return name


def wait_queued(server, count):
    server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == count, f"{count} queued")


def new_gateway(cluster, *flags):
    server = cluster.add_gateway(*flags)
    server.wait_for_health(
        lambda health: health["models"] and all(m["vocab_size"] for m in health["models"]), "the models' metadata"
    )
    return server


def start_worker(cluster, metadata, says, **options):
    """A worker that has its script before it can be given a request."""
    worker = cluster.add_worker(metadata, health=pb.HEALTH_LOADING, **options)
    worker.say(says)
    worker.set_status(health=pb.HEALTH_OK)
    return worker


def test_the_default_outlasts_a_new_model_a_lost_worker_and_a_new_scheduler():
    with scripted.cluster(scheduler=LONG_WORKER_WAIT) as cluster, ThreadPoolExecutor() as pool:
        server = cluster.server
        cluster.add_worker(scripted.model_metadata(name="aardvark"))
        assert default(server) == default(new_gateway(cluster)) == "scripted"
        assert default(new_gateway(cluster, "--default-model", "aardvark")) == "aardvark"

        cluster.worker.close()
        waiting = pool.submit(server.post, COMPLETIONS, ASK)
        wait_queued(server, 1)
        cluster.scheduler.stop(signal.SIGKILL)
        cluster.start_scheduler()
        # Only the other model registers with the new scheduler.
        server.wait_for_health(lambda health: [w["status"] for w in health["workers"]] == ["ok"], "the other worker")
        wait_queued(server, 1)
        late = new_gateway(cluster)
        refusal = late.post(COMPLETIONS, ASK)
        assert refusal.status == 503 and "default model, `scripted`" in refusal.text
        cluster.add_worker(id="rolled")
        assert waiting.result().json()["model"] == "scripted"
        late.wait_for_health(lambda health: health["model"], "the default's metadata")
        assert default(server) == default(late) == "scripted"


def test_workers_keep_the_default_when_the_scheduler_and_every_gateway_restart(tmp_path):
    def wait_models(server, count):
        return server.wait_for_health(lambda it: [m["status"] for m in it["models"]] == ["ok"] * count, "the models")

    with scripted.Cluster() as cluster:
        cluster.start_scheduler()
        server, workers = cluster.add_gateway(), []
        flags = ("--scheduler", cluster.address, "--model", tiny.write(tmp_path), "--device", "cpu")
        for name in "zebra", "aardvark":
            workers.append(cluster.enter_context(Process("worker", *flags, "--served-model-name", name)))
            wait_models(server, len(workers))
            # Ages are only as exact as the time that it takes to register.
            time.sleep(1)
        server.stop()
        cluster.scheduler.stop()
        cluster.start_scheduler()
        assert wait_models(cluster.add_gateway(), 2)["model"] == "zebra"


def test_the_gateways_names_for_the_default_are_honoured_or_refused():
    with scripted.cluster() as cluster:
        cluster.add_worker(scripted.model_metadata(name="aardvark")).say("Other")
        renamed = new_gateway(cluster, "--served-model-name", "house")
        assert [model["id"] for model in renamed.get("/v1/models").json()["data"]] == ["aardvark", "house"]
        assert default(renamed) == "house" and texts(renamed.post(COMPLETIONS, ASK | {"model": "house"})) == ["Hello"]
        both = new_gateway(cluster, "--served-model-name", "house", "--default-model", "aardvark")
        assert texts(both.post(COMPLETIONS, ASK | {"model": "house"})) == ["Other"]

        clash = new_gateway(cluster, "--served-model-name", "aardvark")
        assert clash.health()["status"] == "degraded" and "--served-model-name" in clash.health()["reason"]
        assert texts(clash.post(COMPLETIONS, ASK | {"model": "aardvark"})) == ["Other"]
        assert default(clash) == "scripted" and len(clash.get("/v1/models").json()["data"]) == 2
        misspelt = new_gateway(cluster, "--default-model", "ardvark")
        refusal = misspelt.post(COMPLETIONS, ASK)
        assert refusal.status == 503 and "`ardvark`" in refusal.text and misspelt.health()["status"] == "degraded"


@pytest.mark.parametrize("fault", ["worker", "preemption", "scheduler"])
def test_a_reply_that_has_begun_ends_in_an_error_when_its_weights_are_gone(fault):
    with scripted.cluster(weights("old"), scheduler=LONG_WORKER_WAIT) as cluster:
        old = cluster.worker
        old.say("aaaa", hold_at=2)
        events = cluster.server.stream(COMPLETIONS, ASK)
        assert [next(events)["choices"][0]["text"] for _ in range(2)] == ["a", "a"]
        new = start_worker(cluster, weights("new"), "bbbb", id="new")
        if fault == "preemption":
            old.set_status(draining=True)
            (admit,) = old.running.values()
            finish = {"reason": pb.FINISH_REASON_PREEMPTED}
            old.report(updates=[{"request_id": admit.request_id, "attempt": admit.attempt, "finish": finish}])
        elif fault == "scheduler":
            cluster.scheduler.stop(signal.SIGKILL)
            old.close()
            cluster.start_scheduler()
        else:
            old.close()
        (last,) = events
        assert "replaced by one with other weights" in last["error"]["message"] and not new.requests
        assert texts(cluster.server.post(COMPLETIONS, ASK)) == ["bbbb"]


def test_of_two_live_workers_with_other_weights_the_first_answers_even_for_a_new_scheduler():
    def check():
        health = cluster.server.wait_for_health(
            lambda health: "differs in its weights" in (health["reason"] or ""), "why"
        )
        assert health["status"] == "degraded" and health["reason"].startswith("new: ")
        assert texts(cluster.server.post(COMPLETIONS, ASK | {"n": 4})) == ["Hello"] * 4 and not new.requests

    with scripted.cluster(weights("old")) as cluster:
        new = start_worker(cluster, weights("new"), "bbbb", id="new")
        check()
        cluster.scheduler.stop(signal.SIGKILL)
        cluster.server.wait_for_health(lambda health: health["scheduler"]["pid"] is None, "the loss to show")
        cluster.start_scheduler()
        check()


def test_a_rolling_change_of_weights_finishes_what_has_begun_and_moves_what_has_not():
    with (
        scripted.cluster(weights("old"), scheduler=LONG_WORKER_WAIT, max_running=1) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        server, old = cluster.server, cluster.worker
        script = old.say("aaaa", hold_at=2)
        begun = server.stream(COMPLETIONS, ASK)
        head = next(begun)
        queued = pool.submit(server.post, COMPLETIONS, ASK | {"n": 2})
        wait_queued(server, 2)
        start_worker(cluster, weights("new"), "bbbb", id="new")
        old.set_status(draining=True)
        assert texts(queued.result()) == ["bbbb"] * 2 and texts(server.post(COMPLETIONS, ASK)) == ["bbbb"]
        script.release.set()
        assert "".join(event["choices"][0]["text"] for event in [head, *begun]) == "aaaa"


@pytest.mark.parametrize("generated", [0, 2])
def test_the_choices_of_a_request_never_come_from_two_sets_of_weights(generated):
    with scripted.cluster(weights("old"), scheduler=LONG_WORKER_WAIT, max_running=1) as cluster:
        server, old = cluster.server, cluster.worker
        script = old.say("aaaa", hold_at=generated)
        with server.open("POST", COMPLETIONS, ASK | {"n": 2, "stream": True}) as response:
            wait_until(lambda: old.running, "one choice to run")
            assert not generated or b'"text":"a"' in response.readline()
            new = start_worker(cluster, weights("new"), "bbbb", id="new")
            old.set_status(draining=True)
            if not generated:
                wait_until(lambda: new.requests, "the other choice to move")
                script.release.set()
            rest = response.read().decode()
        if generated:
            assert "replaced" in rest and not new.requests
        else:
            assert (rest.count('"text":"a"'), rest.count('"text":"b"')) == (0, 8)


def test_a_waiting_request_does_not_move_to_another_template():
    with scripted.cluster(scheduler=LONG_WORKER_WAIT) as cluster, ThreadPoolExecutor() as pool:
        cluster.worker.close()
        waiting = pool.submit(cluster.server.post, COMPLETIONS, ASK)
        wait_queued(cluster.server, 1)
        new = cluster.add_worker(scripted.model_metadata(template="{{ messages[0].content }}"))
        assert waiting.result().status == 503 and "replaced" in waiting.result().text and not new.requests


@pytest.mark.parametrize("worker_id", ["scripted", "successor"])
def test_requests_hear_why_a_lost_worker_came_back_unavailable(worker_id):
    with scripted.cluster(scheduler=LONG_WORKER_WAIT) as cluster, ThreadPoolExecutor() as pool:
        cluster.worker.close()
        waiting = pool.submit(cluster.server.post, COMPLETIONS, ASK)
        wait_queued(cluster.server, 1)
        cluster.add_worker(id=worker_id, health=pb.HEALTH_UNAVAILABLE, reason="model.safetensors is missing")
        for reply in waiting.result(), cluster.server.post(COMPLETIONS, ASK):
            assert reply.status == 503 and "model.safetensors is missing" in reply.text
