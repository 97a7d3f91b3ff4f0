"""The scheduler's decisions as clients see them, with scripted workers."""

from concurrent.futures import ThreadPoolExecutor

import scripted
from harness import wait_until


def ask(server, prompt, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else None
    return server.post("/v1/completions", {"prompt": prompt, "max_tokens": 40}, headers)


def wait_queued(server, count):
    server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == count, f"{count} queued requests")


def test_a_key_that_holds_every_seat_and_fills_the_queue_does_not_keep_another_out():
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
