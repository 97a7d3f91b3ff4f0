"""The gateway among other processes: several models, lost schedulers, clients that leave or lag, and its own stop."""

import contextlib
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import harness
import scripted
from operations import Metrics
from scripted import pb

COMPLETIONS = "/v1/completions"
ASK = {"prompt": "Go"}
GO = [{"role": "user", "content": "Go"}]
ROUTES = {
    COMPLETIONS: ASK,
    "/v1/chat/completions": {"messages": GO, "n": 2},
    "/v1/responses": {"input": "Go"},
    "/v1/messages": {"model": "scripted", "messages": GO, "max_tokens": 99},
}
MIXED = "水 flows 🌊 on"


@pytest.fixture
def cluster():
    with scripted.cluster(max_running=2) as cluster:
        yield cluster


def text(events):
    return "".join(event["choices"][0]["text"] for event in events)


def answer(reply):
    assert reply.status == 200, reply.text
    return text([reply.json()])


def scrape(server):
    return Metrics(server.get("/metrics").text)


def settled(server):
    """The metrics, once no request is left."""
    return harness.wait_until(lambda: not (found := scrape(server))("active_requests") and found, "requests to end")


def send(server, path, body):
    """Sends a request, and leaves its reply unread."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=harness.TIMEOUT)
    connection.request("POST", path, json.dumps(body))
    return contextlib.closing(connection)


def wait_queued(server, count):
    server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == count, f"{count} queued")


def test_each_model_has_its_own_metadata_and_health(cluster):
    server = cluster.server
    tokenizer = scripted.byte_tokenizer(added=["Go"])
    other = cluster.add_worker(scripted.model_metadata(tokenizer, "{{ messages[0].content }}!", "another"), context=512)
    other.say("Other")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert [(m.id, m.max_model_len) for m in client.models.list()] == [("another", 512), ("scripted", 32768)]
        for name, text in ("another", "Other"), ("scripted", "Hello"):
            assert client.models.retrieve(name).id == name
            reply = client.chat.completions.create(model=name, messages=GO)
            assert (reply.model, reply.choices[0].message.content) == (name, text)
        with pytest.raises(openai.NotFoundError, match="`another`, `scripted`"):
            client.chat.completions.create(model="third", messages=GO)
    assert list(other.last.prompt) == [tokenizer.token_to_id("Go"), ord("!")]
    assert answer(server.post(COMPLETIONS, ASK)) == "Hello"

    other.set_status(health=pb.HEALTH_UNAVAILABLE, reason="no kernel", remedy="enable one")
    health = server.wait_for_health(lambda health: health["status"] == "degraded", "the fault to show")
    assert [(m["name"], m["status"]) for m in health["models"]] == [("another", "unavailable"), ("scripted", "ok")]
    assert [worker["model"] for worker in health["workers"]] == ["another", "scripted"]
    refusal = server.post(COMPLETIONS, ASK | {"model": "another"})
    assert refusal.status == 503 and "no kernel" in refusal.text
    assert server.get("/readyz").status == 200 and answer(server.post(COMPLETIONS, ASK)) == "Hello"


def test_health_shows_what_workers_report(cluster):
    cache = {"running_pages": 1, "cached_pages": 2, "backed_pages": 3, "prompt_tokens": 4, "cached_tokens": 5}
    shape, drafts = {"layers": 2, "experts_per_layer": 8}, {"drafted": 7, "accepted": 6}
    cluster.worker.report(cache=cache, residency=shape | {"resident": b"\x01\xff"}, work={"head_drafts": drafts})
    (worker,) = cluster.server.wait_for_health(lambda health: health["workers"][0]["cache"], "the report")["workers"]
    assert (worker["cache"], worker["residency"]) == (cache, shape | {"resident": "Af8="})
    assert worker["work"]["head_drafts"] == drafts


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_old_and_new_requests_outlast_a_scheduler(signum):
    with scripted.cluster(scheduler=("--drain-timeout", 0)) as cluster, ThreadPoolExecutor() as pool:
        server = cluster.server
        # The cut falls inside the emoji.
        script = cluster.worker.say(MIXED, hold_at=12)
        events = server.stream(COMPLETIONS, ASK)
        head = ""
        while head != "水 flows ":
            head += text([next(events)])
        cluster.scheduler.stop(signum)
        server.wait_for_health(lambda health: health["scheduler"]["pid"] is None, "the loss to show")
        assert server.get("/readyz").status == 503 and server.get("/v1/models").status == 200
        late = pool.submit(server.post, COMPLETIONS, ASK)
        harness.wait_until(lambda: scrape(server)("active_requests") == 2, "the new request to wait")
        script.release.set()
        cluster.start_scheduler()
        assert head + text(events) == answer(late.result()) == MIXED
        first, *later = cluster.worker.requests
        (resumed,) = (request for request in later if request.origin.request_id == first.origin.request_id)
        assert resumed.sampling.seed == first.sampling.seed and len(resumed.generated) >= 10
        metrics = settled(server)
        assert (metrics("resubmissions_total"), metrics("generated_tokens_total")) == (1, 2 * len(MIXED.encode()) + 2)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_everything_in_any_phase(cluster, stream):
    server, worker = cluster.server, cluster.worker
    for path, body in ROUTES.items():
        body, choices = body | {"stream": stream}, body.get("n", 1)
        for generated in 0, 3:
            worker.say("Hello", hold_at=generated)
            expected = settled(server)("generated_tokens_total") + generated * choices
            with send(server, path, body):
                harness.wait_until(lambda: len(worker.running) == choices, "admission")  # noqa: B023
                harness.wait_until(lambda: scrape(server)("generated_tokens_total") == expected, "tokens")  # noqa: B023
            harness.wait_until(lambda: not worker.running, "the worker to be told")
    with send(server, COMPLETIONS, ASK | {"n": 2}):
        harness.wait_until(lambda: len(worker.running) == 2, "a full batch")
        admitted = len(worker.requests)
        with contextlib.ExitStack() as waiting:
            for path, body in ROUTES.items():
                waiting.enter_context(send(server, path, body | {"stream": stream}))
            wait_queued(server, 5)
        wait_queued(server, 0)
    harness.wait_until(lambda: len(worker.cancelled) == len(worker.requests) == admitted, "the last to be cancelled")
    harness.wait_until(lambda: scrape(server)("requests_total", outcome="cancelled") == 3 * len(ROUTES) + 1, "counts")
    assert scrape(server)("active_requests") == 0


def test_a_reader_that_lags_stalls_nobody_and_one_that_stops_is_dropped():
    # 12 MB in all, which is more than the sockets hold.
    word, count = "x" * 20_000, 600
    with scripted.cluster(scripted.model_metadata(scripted.byte_tokenizer(added=[word]))) as cluster:
        server, worker = cluster.server, cluster.worker
        ids = worker.encode(word) * count
        worker.say(ids, tokens_per_report=10, hold_at=count)
        impatient = cluster.add_gateway("--client-timeout", 1)
        impatient.wait_loaded()
        lagging = server.stream(COMPLETIONS, ASK | {"max_tokens": count})
        head = text([next(lagging)])
        with send(impatient, COMPLETIONS, ASK | {"stream": True}):
            harness.wait_until(lambda: worker.cancelled, "the reader to be dropped")
        worker.say("Hello")
        assert answer(server.post(COMPLETIONS, ASK)) == "Hello"
        # What the reader has not taken waits as token ids, not as text.
        assert scrape(server)("generated_tokens_total") < count
        assert head + text(lagging) == word * count


def test_sigterm_fails_readiness_first_and_then_lets_requests_finish(cluster):
    server = cluster.add_gateway("--drain-delay", 2)
    server.wait_loaded()
    script = cluster.worker.say("Hello", hold_at=2)
    events = server.stream(COMPLETIONS, ASK)
    head = next(events)
    cluster.worker.say("Late")
    with socket.create_connection(("127.0.0.1", server.port), harness.TIMEOUT) as idle:
        server.process.terminate()
        health = server.wait_for_health(lambda health: health["draining"], "the drain")
        late = server.post(COMPLETIONS, ASK)
        assert (health["status"], server.get("/readyz").status, server.get("/livez").status) == (
            "unavailable",
            503,
            200,
        )
        assert (answer(late), late.headers["Connection"]) == ("Late", "close")
        assert idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        server.get("/livez")
    script.release.set()
    assert text([head, *events]) == "Hello" and server.process.wait(30) == 0


@pytest.mark.parametrize(("signum", "seconds"), [(signal.SIGTERM, 0), (signal.SIGINT, 3600)])
def test_requests_that_outlast_the_drain_or_ctrl_c_are_told(cluster, signum, seconds):
    server = cluster.add_gateway("--drain-delay", seconds, "--drain-timeout", seconds)
    server.wait_loaded()
    cluster.worker.say("Hello", hold_at=1)
    with send(server, COMPLETIONS, ASK) as whole:
        events = server.stream(COMPLETIONS, ASK)
        next(events)
        harness.wait_until(lambda: len(cluster.worker.running) == 2, "admission")
        assert server.stop(signum) == 0
        assert whole.getresponse().status == 503 and "shutting down" in next(events)["error"]["message"]


def test_each_request_is_accounted_for_once(cluster):
    server, worker = cluster.add_gateway("--log-format", "json"), cluster.worker
    server.wait_loaded()
    worker.say("Hello", cached_tokens=1)
    made = server.post(COMPLETIONS, ASK | {"n": 2})
    assert worker.last.origin.request_id == made.headers["x-request-id"] == made.json()["id"].replace("cmpl-", "req_")
    assert made.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 1
    metrics = settled(server)
    totals = [metrics(f"{kind}_tokens_total") for kind in ("prompt", "cached_prompt", "generated")]
    timed = [metrics(f"time_{kind}_seconds_count") for kind in ("to_first_token", "between_tokens")]
    assert (totals, timed) == ([4, 2, 12], [2, 10])

    worker.say("Hello", hold_at=3)
    server.post(COMPLETIONS, ASK | {"stop": "l"}, {"x-request-id": "ok"})
    server.post(COMPLETIONS, ASK | {"model": "unheard-of"}, {"x-request-id": "invalid"})
    worker.say("Hello", failure="logits are not finite")
    server.post(COMPLETIONS, ASK | {"stream": True}, {"x-request-id": "failed"})

    def outcomes():
        lines = [json.loads(line) for line in server.log().split("\n")[:-1] if '"outcome"' in line]
        return len(lines) == 4 and {line["request_id"]: line["outcome"] for line in lines}

    expected = {made.headers["x-request-id"]: "ok"} | {outcome: outcome for outcome in ("ok", "invalid", "failed")}
    assert harness.wait_until(outcomes, "four lines") == expected
    metrics = scrape(server)
    counts = [metrics("requests_total", model="scripted", outcome=outcome) for outcome in ("ok", "failed", "cancelled")]
    assert counts == [2, 1, 0] and metrics("requests_total", model="", outcome="invalid") == 1
    assert "unheard-of" not in metrics.text
