"""One client can take neither the gateway's memory nor its turn from others."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

import harness
import protocols
import scripted
from protocols import HELLO, ROUTES

COMPLETIONS = "/v1/completions"
LONG = 16_000


@pytest.fixture(scope="module")
def cluster():
    with scripted.cluster(gateway=["--api-key", "greedy,other"], context=100_000) as cluster:
        yield cluster


def peak_mib(cluster):
    status = Path(f"/proc/{cluster.server.health()['gateway']['pid']}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) >> 10


def test_more_logprobs_than_the_limit_are_refused_and_an_open_end_is_cut_to_it(cluster):
    cluster.worker.say("Hi")
    echoed = {"prompt": [97] * LONG, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1}
    for body in echoed, echoed | {"stream": True}, {"prompt": "a", "logprobs": 20, "n": 64, "max_tokens": LONG}:
        reply = cluster.server.post(COMPLETIONS, body)
        assert (reply.status, reply.json()["error"]["param"]) == (400, "n") and "131072 tokens" in reply.text
    assert cluster.server.post(COMPLETIONS, {"prompt": "a", "logprobs": 20, "n": 64}).status == 200
    assert cluster.worker.last.max_tokens == 131072 // 64


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("route", "body", "entries"),
    [
        (COMPLETIONS, {"prompt": [97] * 2047, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1}, 2047 * 64),
        (ROUTES["chat"], protocols.body("chat", limit=LONG, logprobs=True, top_logprobs=20), LONG),
        (ROUTES["responses"], protocols.body("responses", limit=4000, top_logprobs=20, stream=True), 4000 * 5),
    ],
    ids=["echo", "chat", "responses"],
)
@pytest.mark.heavy
def test_many_logprobs_take_little_memory(route, body, entries):
    with scripted.cluster() as cluster:
        cluster.worker.say("a" * LONG, tokens_per_report=500)
        with cluster.server.open("POST", route, body) as response:
            assert response.status == 200 and response.read().count(b'"t"') >= entries
        assert peak_mib(cluster) < 256


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("count", "code"), [(87_000, "context"), (200_000, "262144 JSON values")])
@pytest.mark.heavy
def test_many_messages_take_little_memory(count, code):
    messages = [{"role": role, "content": "a"} for role in ("assistant", "user")] * (count // 2)
    with scripted.cluster() as cluster:
        reply = cluster.server.post(ROUTES["chat"], {"messages": messages})
        assert reply.status == 400 and code in reply.text
        assert peak_mib(cluster) < 256


def test_a_keys_large_requests_hold_up_no_other_and_end_with_their_callers(cluster):
    server = cluster.server
    body = json.dumps({"messages": [{"role": "user", "content": " " * 8_000_000}]})

    def send(stack):
        connection = stack.enter_context(contextlib.closing(server.connect()))
        connection.request("POST", "/tokenize", body, {"Authorization": "Bearer greedy"})
        return connection

    with contextlib.ExitStack() as stack:
        last = [send(stack) for _ in range(4)][-1]
        for key in "other", "greedy":
            assert server.post("/tokenize", {"messages": HELLO}, {"Authorization": f"Bearer {key}"}).status == 200
        last.sock.setblocking(False)
        with pytest.raises(BlockingIOError):
            last.sock.recv(1)
    large = {"messages": HELLO, "user": "a" * (2 << 20)}
    harness.wait_until(
        lambda: server.post("/tokenize", large, {"Authorization": "Bearer greedy"}).status == 200, "room"
    )
