"""A kernel that is wrong, crashes or hangs costs its worker a restart at most, and the next kernel serves."""

import os
import signal

import pytest

import checkpoints
from harness import Process, Server, free_port, serve, wait_until
from operations import Metrics

REQUEST = {"prompt": "t5 t6 t7", "temperature": 0, "max_tokens": 6, "ignore_eos": True}
# Far beyond what the small model needs, even on a busy machine.
KERNEL_TIMEOUT = ("--kernel-timeout", 5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    checkpoints.build("granite", folder)
    return folder


def complete(server):
    reply = server.post("/v1/completions", REQUEST)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]["text"]


def chosen(worker):
    return {kernel["op"]: kernel["chosen"] for kernel in worker["kernels"]}


def rejected(worker):
    return {lost["name"]: lost["reason"] for kernel in worker["kernels"] for lost in kernel["rejected"]}


def restarts(process):
    return process.log().count("starts over")


@pytest.fixture(scope="module")
def sound(model):
    """The reply with no fault, and the kernel of each op."""
    with serve(model=model, expect="ok") as server:
        kernels = chosen(server.health()["workers"][0])
        if any(name.endswith("portable") for name in kernels.values()):
            pytest.skip("this CPU has no kernel to fall back from")
        return complete(server), kernels


def test_each_flaw_in_a_self_test_costs_only_that_kernel(model, sound):
    text, kernels = sound
    flaws = {
        "linear": ("wrong", "wrong numbers"),
        "sample": ("nan", "wrong numbers"),
        "experts": ("segfault", "crashed with SIGSEGV"),
        "norm": ("abort", "crashed with SIGABRT"),
        "attention": ("hang", "hung for 5 s"),
    }
    injected = ",".join(f"{flaw}:{kernels[op]}" for op, (flaw, _) in flaws.items())
    with serve(*KERNEL_TIMEOUT, "--inject-fault", injected, model=model, expect=None) as server:
        others = wait_until(lambda: server.children("worker") and {p.pid for p in server.family()}, "the worker")
        (worker,) = server.wait_for_health(lambda health: health["status"] == "degraded", "the fallback")["workers"]
        for op, (_, reason) in flaws.items():
            assert reason in rejected(worker)[kernels[op]] and kernels[op] in worker["reason"]
        assert [op for op, name in chosen(worker).items() if name == kernels[op]] == ["embed"]
        assert complete(server) == text and restarts(server) == 3
        assert Metrics(server.get("/metrics").text)("kernel_fallbacks") >= len(flaws)
        assert {process.pid for process in server.family()} == others
        # The worker must still die with its supervisor.
        server.stop(signal.SIGKILL)


@pytest.mark.parametrize(("flaw", "reason"), [("segfault", "SIGSEGV"), ("poison", "context"), ("hang", "hung")])
def test_a_request_outlives_a_kernel_that_faults_while_serving(model, sound, flaw, reason):
    text, kernels = sound
    timeout = ("--kernel-timeout", 3) if flaw == "hang" else ()
    with serve(*timeout, "--inject-fault", f"{flaw}:{kernels['experts']}:serving", model=model, expect="ok") as server:
        assert complete(server) == text
        (worker,) = server.health()["workers"]
        assert worker["status"] == "degraded" and reason in rejected(worker)[kernels["experts"]]
        assert restarts(server) == 2


@pytest.mark.parametrize("injected", ["segfault:cpu.embed.*", "abort:*:serving"])
def test_restarts_end_when_no_kernel_is_sound(model, injected):
    with serve("--inject-fault", injected, model=model, expect=None) as server:

        def given_up(health):
            server.post("/v1/completions", REQUEST)
            return "crashed with" in (health["reason"] or "") and health["status"] == "unavailable"

        (worker,) = server.wait_for_health(given_up, "the worker to give up")["workers"]
        reply = server.post("/v1/completions", REQUEST)
        assert reply.status == 503 and worker["reason"] in reply.text and "spillway doctor" in reply.text


def test_a_device_that_was_given_up_is_tried_again(model):
    with serve("--inject-fault", "segfault:cpu.embed.*", model=model, expect=None) as server:
        server.wait_for_health(lambda health: "crashed with" in (health["reason"] or ""), "the worker to give up")
        before = restarts(server)
        wait_until(lambda: restarts(server) > before, "another try")


def test_a_lone_worker_comes_back_as_itself_with_no_supervisor(model, sound):
    text, kernels = sound
    port = free_port()
    scheduler = ("--scheduler", f"127.0.0.1:{port}")
    fault = ("--inject-fault", f"poison:{kernels['linear']},segfault:{kernels['norm']}:serving")
    with (
        Process("scheduler", "--port", port),
        Server(*scheduler, role="gateway") as gateway,
        Process("worker", *scheduler, "--model", model, "--device", "cpu", *fault) as process,
    ):
        (before,) = gateway.wait_for_health(lambda health: health["status"] == "degraded", "the fallback")["workers"]
        assert "context" in rejected(before)[kernels["linear"]] and complete(gateway) == text
        (after,) = gateway.health()["workers"]
        assert (after["id"], after["pid"]) == (before["id"], process.pid)
        assert process.stop() == 0


def test_signals_from_outside_cost_no_kernel(model, sound):
    def is_replaced(health, pid):
        return health["status"] == "ok" and health["workers"][0]["pid"] != pid

    with serve(model=model, expect="ok") as server:
        for signum in (signal.SIGSEGV, signal.SIGSEGV, signal.SIGKILL):
            (worker,) = server.children("worker")
            os.kill(worker.pid, signum)
            worker.wait(30)
            health = server.wait_for_health(lambda health, old=worker.pid: is_replaced(health, old), "a new worker")
        assert (chosen(health["workers"][0]), restarts(server)) == (sound[1], 0)


def test_a_kernel_that_gives_nan_while_serving_gives_no_token(model):
    with serve("--inject-fault", "nan:*:serving", model=model, expect="ok") as server:
        with server.open("POST", "/v1/completions", REQUEST | {"stream": True}) as response:
            body = response.read().decode()
        assert "not finite" in body and '"text"' not in body
        health = server.wait_for_health(lambda health: health["status"] == "degraded", "the failure to show")
        assert "not finite" in health["reason"]
