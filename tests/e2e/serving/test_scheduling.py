"""The scheduler's decisions as clients see them, mostly with scripted workers."""

from concurrent.futures import ThreadPoolExecutor

import scripted
import tiny
from harness import serve, wait_until


def ask(server, prompt, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else None
    return server.post("/v1/completions", {"prompt": prompt, "max_tokens": 40}, headers)


def wait_queued(server, count):
    server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == count, f"{count} queued requests")


def test_a_key_that_holds_every_running_slot_and_fills_the_queue_does_not_keep_another_out():
    flags = {"gateway": ["--api-key", "greedy", "--api-key", "modest"], "scheduler": ["--max-queued-requests", 2]}
    with scripted.cluster(max_running=2, **flags) as cluster, ThreadPoolExecutor(4) as pool:
        server, worker, endless = cluster.server, cluster.worker, scripted.Script("Held", hold_at=2)
        worker.script = lambda request: endless if worker.decode(request.prompt) == "long" else scripted.Script("Hi")
        held = [pool.submit(ask, server, "long", "greedy") for _ in range(4)]
        try:
            wait_queued(server, 2)
            assert ask(server, "long", "greedy").status == 429
            assert ask(server, "short", "modest").json()["choices"][0]["text"] == "Hi"
            assert not any(reply.done() for reply in held)
        finally:
            endless.release.set()
        assert [reply.result().json()["choices"][0]["text"] for reply in held] == ["Held"] * 4


def test_a_key_that_holds_most_pages_makes_way_for_the_long_prompt_of_another():
    keys = ["--api-key", "greedy", "--api-key", "modest"]
    capacity = {"pages": 64, "page_tokens": 16, "max_running": 4, "max_prefill_tokens": 64, "max_model_len": 1024}
    with scripted.cluster(gateway=keys, capacity=capacity) as cluster:
        server, worker = cluster.server, cluster.worker
        endless = worker.say("Held", hold_at=2)
        held = server.stream("/v1/completions", {"prompt": "a" * 700})
        head = [next(held), next(held)]
        worker.report(free_pages=20)
        server.wait_for_health(lambda health: health["workers"][0]["free_pages"] == 20, "the pages to be taken")
        worker.script = lambda request: endless if request.generated else scripted.Script("Hi")
        assert ask(server, "b" * 800, "modest").json()["choices"][0]["text"] == "Hi"
        endless.release.set()
        assert "".join(event["choices"][0]["text"] for event in [*head, *held]) == "Held"
        first, other, resumed = worker.requests
        assert len(resumed.generated) == 2 and first.cache_scope == resumed.cache_scope != other.cache_scope


def test_a_short_prompt_is_answered_during_the_long_prompt_of_another_key(tmp_path):
    def prefilled(health):
        return health["workers"][0]["work"]["prefill"]["tokens"] if health["workers"][0]["work"] else 0

    length = 60_000
    tiny.configure(tiny.write(tmp_path), max_position_embeddings=65536)
    keys = ("--api-key", "greedy", "--api-key", "modest")
    with serve(*keys, "--max-prefill-length", 64, "--num-tokens", 65536, model=tmp_path) as server:
        with server.open("POST", "/v1/completions", {"prompt": [5] * length, "max_tokens": 1, "stream": True}):
            server.wait_for_health(prefilled, "the long prompt to start")
            assert ask(server, [6] * 8, "modest").status == 200
        health = server.wait_for_health(lambda health: not health["workers"][0]["cache"]["running_pages"], "the end")
        assert prefilled(health) < length


def test_a_request_that_kills_its_worker_fails_and_its_neighbour_finishes():
    with scripted.cluster() as cluster, ThreadPoolExecutor() as pool:
        server, worker, text = cluster.server, cluster.worker, "abcdefghijklmnopqrstuvwxyz"
        held = scripted.Script(text, hold_at=2)

        def script(request):
            if worker.decode(request.prompt) != "poison":
                return held if len(worker.requests) == 1 else scripted.Script(text, pause=0.01)
            worker.crash()
            return scripted.Script(hold_at=0, release=held.release)

        worker.script = script
        neighbour = pool.submit(ask, server, "innocent")
        try:
            wait_until(lambda: worker.running, "the neighbour to run")
            reply = ask(server, "poison")
        finally:
            held.release.set()
        assert reply.status == 500 and "may be what kills it" in reply.text
        assert neighbour.result().json()["choices"][0]["text"] == text
        assert [worker.decode(request.prompt) for request in worker.requests].count("poison") <= 4


def test_the_wait_for_a_worker_has_a_deadline():
    with scripted.cluster(scheduler=["--worker-wait", 1]) as cluster:
        cluster.worker.close()
        reply = ask(cluster.server, "Hello")
        assert reply.status == 503 and "no worker could take the request within 1 s" in reply.text


def test_a_request_whose_client_hangs_up_in_the_queue_never_runs():
    with scripted.cluster(max_running=1) as cluster:
        server, script = cluster.server, cluster.worker.say("Held", hold_at=2)
        running = server.stream("/v1/completions", {"prompt": "first"})
        next(running)
        with server.open("POST", "/v1/completions", {"prompt": "second", "stream": True}):
            wait_queued(server, 1)
        wait_queued(server, 0)
        script.release.set()
        assert list(running) and ask(server, "third").status == 200
        assert [cluster.worker.decode(request.prompt) for request in cluster.worker.requests] == ["first", "third"]
