"""Real roles are killed, frozen, cut off and stopped, and replies equal those of an undisturbed run."""

import contextlib
import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import Server, free_port, serve, wait_until
from operations import DIRECT, Relay, Role

CHAT = "/v1/chat/completions"
COLOURS = {"type": "array", "minItems": 90, "items": {"enum": ["red", "green", "blue", "pink", "gold", "grey"]}}
# Which colour comes next depends on the grammar's state, on the counts so far, and on the seed.
CONSTRAINED = {
    "messages": [{"role": "user", "content": "Tell me a story."}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "colours", "schema": COLOURS}},
    "frequency_penalty": 1.5,
    "repetition_penalty": 1.3,
    "temperature": 0.7,
    "seed": 5,
    "max_tokens": 170,
}
WORKER = ("--device", "cpu", "--moe-cpu-threads", 1, "--num-tokens", 2048, "--deterministic", "--speculation", "off")


class Cluster(contextlib.ExitStack):
    """Each worker reaches the scheduler through a relay of its own."""

    def __init__(self, model):
        super().__init__()
        self.model, self.port, self.workers, self.relays, self.names = model, free_port(), {}, {}, itertools.count()
        self.address = f"127.0.0.1:{self.port}"
        self.start_scheduler()
        self.gateway = self.enter_context(Server("--scheduler", self.address, role="gateway"))

    def start_scheduler(self):
        self.scheduler = self.enter_context(Role("scheduler", "--port", self.port, "--drain-timeout", 1))

    def start_worker(self):
        name = f"w{next(self.names)}"
        relay = self.relays[name] = self.enter_context(contextlib.closing(Relay(self.port)))
        flags = ("--scheduler", relay.address, "--model", self.model, "--worker-id", name, "--drain-timeout", 0)
        self.workers[name] = self.enter_context(Role("worker", *flags, *WORKER))

    def living(self):
        return {name: worker for name, worker in self.workers.items() if worker.process.poll() is None}

    def wait_serving(self):
        def all_serve(health):
            serving = {worker["id"] for worker in health["workers"] if worker["status"] == "ok"}
            return serving == self.living().keys() and health["status"] in ("ok", "degraded")

        self.gateway.wait_for_health(all_serve, "the workers to serve")

    def busy_worker(self):
        def busy():
            return [worker["id"] for worker in self.gateway.health()["workers"] if worker["active_requests"]]

        (name,) = wait_until(busy, "the request to run")
        return name


@pytest.fixture(scope="module")
def cluster(smollm2):
    with Cluster(smollm2) as cluster:
        cluster.start_worker()
        cluster.start_worker()
        cluster.wait_serving()
        yield cluster


def content(events):
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


def test_one_stream_outlives_every_fault_with_its_grammar_and_penalties(cluster):
    gateway = cluster.gateway
    expected = gateway.post(CHAT, CONSTRAINED).json()["choices"][0]["message"]["content"]
    assert len(set(json.loads(expected[: expected.rindex(",")] + "]"))) > 3
    events, received = gateway.stream(CHAT, CONSTRAINED), []

    def go_on():
        received.extend(itertools.islice(events, 24))

    def moved(cause, count):
        wait_until(lambda: cluster.scheduler.metrics()("migrations_total", cause=cause) == count, "the request to move")
        go_on()

    go_on()
    frozen = cluster.workers[cluster.busy_worker()].process
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: cluster.scheduler.lines("a worker is lost"), "the freeze to be found out")
    frozen.send_signal(signal.SIGCONT)
    moved("lost", 1)

    relay = cluster.relays[cluster.busy_worker()]
    relay.flowing.clear()
    moved("lost", 2)
    relay.flowing.set()

    cluster.scheduler.stop(signal.SIGKILL)
    cluster.start_scheduler()
    go_on()

    cluster.workers[cluster.busy_worker()].stop(signal.SIGKILL)
    moved("lost", 1)

    # This is the last worker, so the stream waits for a new one.
    assert cluster.workers[cluster.busy_worker()].stop() == 0
    cluster.start_worker()
    moved("drain", 1)
    assert content([*received, *events]) == expected


def test_replacing_the_scheduler_and_every_worker_under_load_fails_no_request(cluster):
    body = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,", "temperature": 0, "max_tokens": 8}
    replies, done = [], threading.Event()

    def load():
        while not done.is_set():
            replies.append(cluster.gateway.post("/v1/completions", body))

    def go_on():
        wanted = len(replies) + 4
        wait_until(lambda: len(replies) >= wanted, "more replies")

    cluster.wait_serving()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            go_on()
            assert cluster.scheduler.stop() == 0
            cluster.start_scheduler()
            go_on()
            assert {worker.stop() for worker in cluster.living().values()} == {0}
            cluster.start_worker()
            go_on()
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 3
    assert [reply.text for reply in replies if reply.status != 200] == []
    assert {reply.json()["choices"][0]["text"] for reply in replies} == {" 11, 12,"}
    # Workers that left by themselves are not missed once another serves.
    cluster.gateway.wait_for_health(lambda health: health["status"] == "ok", "the old workers to be forgotten")


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("prompt_tokens", [1, 1500], ids=["decode", "prefill"])
def test_a_hang_up_frees_the_pages(cluster, prompt_tokens, stream):
    def total(name, **labels):
        return sum(worker.metrics()(name, **labels) for worker in cluster.living().values())

    cluster.wait_serving()
    body = {"prompt": [9 + stream] * prompt_tokens, "max_tokens": 2000 - prompt_tokens, "ignore_eos": True}
    steps = total("steps_total")
    with contextlib.closing(cluster.gateway.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
        wait_until(lambda: total("kv_pages", state="running"), "the request to hold pages")
    wait_until(lambda: not total("kv_pages", state="running"), "the pages to be freed")
    assert total("steps_total") - steps < 500
    assert cluster.scheduler.metrics()("running_requests") == 0


def test_an_unknown_model_is_worth_a_retry_while_a_worker_loads(cluster):
    def ask(model):
        return cluster.gateway.post(
            "/v1/messages", {"model": model, "messages": CONSTRAINED["messages"], "max_tokens": 1}
        )

    def loading():
        # A WorkerMessage with the status {id: "x", health: LOADING}.
        yield b"\x0a\x05\x0a\x01x\x20\x01"
        done.wait()

    cluster.wait_serving()
    assert ask("other").status == 404
    done = threading.Event()
    with grpc.insecure_channel(cluster.address, DIRECT) as channel, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        stack.callback(channel.stream_stream("/spillway.v1.WorkerLink/Attach")(loading()).cancel)
        reply = wait_until(lambda: reply if (reply := ask("other")).status != 404 else None, "the worker to be seen")
        assert reply.status == 503 and "still loading" in reply.text
        assert ask("claude-x").status == 200
    wait_until(lambda: ask("other").status == 404, "the worker to be lost")


def test_a_replaced_worker_says_why_and_waits_for_its_id(cluster):
    cluster.wait_serving()
    (name, first), *others = cluster.living().items()
    for _, other in others:
        other.stop()
    flags = ("--scheduler", cluster.address, "--model", cluster.model, "--worker-id", name)
    with Role("worker", *flags, *WORKER) as second:
        readiness = first.wait_readiness("another worker")
        assert readiness.status == 503 and "--worker-id" in readiness.json()["remedy"]
        wait_until(lambda: second.probe("/readyz").status == 200, "the second to load")
        cluster.wait_serving()
        assert cluster.gateway.post(CHAT, CONSTRAINED | {"max_tokens": 40}).status == 200
        assert len(cluster.scheduler.lines("namesake")) == len(first.lines("another worker")) == 1
        assert first.probe("/readyz").status == 503
    wait_until(lambda: first.probe("/readyz").status == 200, "the first to have its id again")
    assert cluster.gateway.post(CHAT, CONSTRAINED | {"max_tokens": 1}).status == 200


def test_serve_restarts_frozen_roles_but_not_after_a_pause_of_them_all(smollm2):
    def pids():
        return {process.pid for process in server.family()}

    with serve("--device", "hip:0", "--freeze-timeout", 2, model=smollm2, expect="unavailable") as server:
        family, before = server.family(), pids()
        for process in family:
            process.suspend()
        threading.Event().wait(2.5)
        for process in family:
            process.resume()
        assert server.wait_loaded() and pids() == before

        for process in family:
            if process.pid != server.pid:
                process.suspend()
        wait_until(lambda: len(pids() - before) == 3, "the roles to restart")
        assert server.wait_loaded() and pids() & before == {server.pid} and "has been frozen" in server.log()
