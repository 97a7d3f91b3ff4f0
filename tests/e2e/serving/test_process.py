"""The processes of `spillway serve`: they start, come back when killed, and leave nothing behind."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Process, Server, environment, free_port, serve, wait_until

# Counting leaves no near ties, so a resumed request picks the same tokens though it is batched differently.
COUNT = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,", "temperature": 0, "ignore_eos": True, "max_tokens": 120}
COUNTED = "".join(f" {number}," for number in range(11, 41))

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def count(server, max_tokens=8):
    reply = server.post("/v1/completions", {**COUNT, "max_tokens": max_tokens})
    assert reply.status == 200, reply.text
    assert reply.json()["choices"][0]["text"] == COUNTED[:max_tokens]


def text(events):
    return "".join(choice["text"] for event in events for choice in event["choices"])


def pids(server):
    return {role: [child.pid for child in server.children(role)] for role in ("gateway", "scheduler", "worker")}


def active(health):
    return [worker["active_requests"] for worker in health["workers"]]


def paste(server):
    """Runs the request that `serve` printed in a shell."""
    wait_until(lambda: "\ncurl " in server.log(), "the example request")
    command = "curl " + server.log().split("\ncurl ")[1].split("\n\n")[0]
    env = environment({"SPILLWAY_API_KEY": server.api_key, "no_proxy": "127.0.0.1"})
    return json.loads(subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True).stdout)


@needs_curl
def test_serve_starts_three_roles_and_prints_a_request_that_works(smollm2):
    with serve("--api-key", "open sesame", "--served-model-name", "it's a $model", model=smollm2) as server:
        health, children = server.health(), pids(server)
        assert len(server.family()) == 4
        assert children["scheduler"] == [health["scheduler"]["pid"]]
        assert children["worker"] == [worker["pid"] for worker in health["workers"]]
        assert not any("sesame" in " ".join(child.cmdline()) for child in server.family() if child.pid != server.pid)

        reply = paste(server)
        assert "Memory plan of worker-0 (cpu)" in server.log() and "sesame" not in server.log()
        assert reply["model"] == "it's a $model" and reply["choices"][0]["message"]["content"]


@needs_curl
def test_a_model_with_no_chat_template_gets_a_request_that_works(smollm2, tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(smollm2 / name)
    with serve(model=tmp_path) as server:
        reply = paste(server)
        assert (reply["model"], reply["object"]) == (tmp_path.name, "text_completion")


@pytest.mark.parametrize("loaded", [False, True], ids=["loading", "serving"])
@pytest.mark.parametrize(("signum", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_a_signal_leaves_no_process(smollm2, signum, code, loaded):
    with serve(model=smollm2, expect="ok" if loaded else None) as server:
        wait_until(lambda: server.children("worker"), "the worker to start")
        assert server.stop(signum) == code
        assert "restarts" not in server.log() and "is killed" not in server.log()


def test_ctrl_c_during_a_request_tells_the_client_and_leaves_no_process(smollm2):
    with serve(model=smollm2) as server:
        events = server.stream("/v1/completions", {**COUNT, "max_tokens": 2000})
        next(events)
        os.killpg(server.pid, signal.SIGINT)
        assert "the server is shutting down" in list(events)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert not server.family() and "restarts" not in server.log() and "lost the" not in server.log()


def test_a_scheduler_that_stops_just_before_the_other_roles_is_not_reported_lost(smollm2):
    with serve(model=smollm2) as server:
        server.process.send_signal(signal.SIGSTOP)
        server.children("scheduler")[0].terminate()
        server.wait_for_health(lambda health: health["status"] != "ok", "the scheduler to go")
        os.killpg(server.pid, signal.SIGINT)
        server.process.send_signal(signal.SIGCONT)
        assert server.process.wait(30) == 0 and "lost the" not in server.log()


def test_workers_on_one_machine_divide_its_cores(smollm2):
    def threads(worker):
        names = [path.read_text() for path in Path(f"/proc/{worker.pid}/task").glob("*/comm")]
        return 1 + sum(name.startswith("cpu-") for name in names)

    with serve(model=smollm2) as one, serve("--device", "cpu,cpu", model=smollm2, expect="ok") as two:
        share = max(threads(*one.children("worker")) // 2, 1)
        assert [threads(worker) for worker in two.children("worker")] == [share, share]


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_a_frozen_child_is_not_left_behind(smollm2, signum):
    with serve(model=smollm2) as server:
        server.children("worker")[0].suspend()
        server.stop(signum)
        assert not server.family()


@pytest.mark.parametrize("role", ["scheduler", "worker"])
def test_a_stream_outlives_a_killed_role(smollm2, role):
    with serve(model=smollm2) as server:
        before = pids(server)
        events = server.stream("/v1/completions", COUNT)
        head = [next(events) for _ in range(3)]
        server.children(role)[0].kill()
        assert text([*head, *events]) == COUNTED
        after = pids(server)
        assert [name for name in before if before[name] != after[name]] == [role]
        assert server.wait_loaded()["status"] == "ok"


def test_a_killed_gateway_returns_on_its_port_and_its_requests_are_dropped(smollm2):
    with serve(model=smollm2) as server:
        before = pids(server)
        events = server.stream("/v1/completions", {**COUNT, "max_tokens": 4000})
        next(events)
        server.children("gateway")[0].kill()
        server.wait_for_health(lambda health: health["status"] == "ok" and active(health) == [0], "an idle server")
        count(server)
        after = pids(server)
        assert [name for name in before if before[name] != after[name]] == ["gateway"]


def test_restarts_back_off(smollm2):
    with serve("--device", "hip:0", model=smollm2, expect="unavailable") as server:
        for _ in range(3):
            (worker,) = wait_until(lambda: server.children("worker"), "the worker to restart")
            worker.kill()
            worker.wait(30)
        wait_until(lambda: server.children("worker"), "the worker to restart")
        delays = [line.split()[-1] for line in server.log().splitlines() if "restarts in" in line]
        assert delays == ["100ms", "200ms", "400ms"]


def test_two_workers_share_the_load_and_cover_for_each_other(smollm2):
    with serve("--device", "cpu,cpu", "--moe-cpu-threads", 1, model=smollm2, expect="ok") as server:
        assert len(set(pids(server)["worker"])) == 2
        streams = [server.stream("/v1/completions", COUNT) for _ in range(2)]
        heads = [next(stream) for stream in streams]
        health = server.wait_for_health(lambda health: active(health) == [1, 1], "a request on each worker")
        os.kill(health["workers"][0]["pid"], signal.SIGKILL)
        health = server.wait_for_health(lambda health: health["status"] != "ok", "the loss to show")
        assert health["status"] == "degraded" and "worker-0" in health["reason"]
        assert [text([head, *stream]) for head, stream in zip(heads, streams, strict=True)] == [COUNTED] * 2
        assert server.wait_loaded()["status"] == "ok"


def test_two_instances_run_at_once(smollm2):
    with serve(model=smollm2, expect=None) as first, serve(model=smollm2, expect=None) as second:
        for server in (first, second):
            assert [worker["pid"] for worker in server.wait_loaded()["workers"]] == pids(server)["worker"]
            count(server)


def test_a_full_queue_refuses_and_recovers(smollm2):
    with serve("--max-running-requests", 1, "--max-queued-requests", 1, model=smollm2) as server:
        running = server.stream("/v1/completions", {**COUNT, "max_tokens": 4000})
        next(running)
        with ThreadPoolExecutor() as pool:
            queued = pool.submit(count, server)
            server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == 1, "a queued request")
            refused = server.post("/v1/completions", COUNT)
            running.close()
            queued.result()
        assert refused.status == 429 and "queue" in refused.text


def test_roles_run_apart_and_start_in_any_order(smollm2):
    port = free_port()
    scheduler = ("--scheduler", f"127.0.0.1:{port}")
    with (
        Server(*scheduler, role="gateway") as gateway,
        Process("worker", *scheduler, "--model", smollm2, "--device", "cpu", "--served-model-name", "small") as worker,
    ):
        assert gateway.wait_for_health(bool, "the gateway")["status"] != "ok"
        with Process("scheduler", "--port", port) as process:
            health = gateway.wait_loaded()
            assert (health["scheduler"]["pid"], health["workers"][0]["pid"]) == (process.pid, worker.pid)
            assert gateway.get("/v1/models").json()["data"][0]["id"] == "small"
            count(gateway)
            assert process.stop() == 0
        assert worker.stop() == 0 and gateway.stop() == 0
