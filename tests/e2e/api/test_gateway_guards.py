"""Keys, other sites' pages, and clients that send too much or too slowly."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import harness
import scripted

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"model": "scripted", "max_tokens": 16, "messages": [{"role": "user", "content": "Hello"}]}
KEYS = "first-key", "second-key", "third-key"
NO_KEY = {"Authorization": None}
PAGE = "https://chat.example.com"
LIMIT = 8 << 20


@pytest.fixture(scope="module")
def cluster():
    keys = "--api-key", KEYS[0], "--api-key", f"{KEYS[1]},{KEYS[2]}\n"
    flags = *keys, "--allow-origin", PAGE, "--allow-host", "*.example.org", "--log-level", "trace"
    with scripted.cluster(gateway=flags, scheduler=("--max-queued-requests", 1), max_running=1) as cluster:
        yield cluster


@pytest.fixture
def server(cluster):
    cluster.worker.say("Hi")
    return cluster.server


@pytest.fixture(scope="module")
def keyless(cluster):
    """A gateway with the default guards, but for its timeouts."""
    server = cluster.add_gateway("--client-timeout", 1)
    server.wait_loaded()
    return server


def code_of(reply):
    return reply.status, reply.json()["error"]["code"]


@contextlib.contextmanager
def raw(server, data):
    with socket.create_connection(("127.0.0.1", server.port), harness.TIMEOUT) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as answer:
            yield answer


def head(*lines):
    return "\r\n".join([f"POST {CHAT} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def test_each_key_opens_both_protocols_and_is_never_logged(cluster, server):
    for key in (*KEYS, ",".join(KEYS)):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key) as client:
            assert client.chat.completions.create(**HELLO).choices[0].message.content == "Hi"
        with anthropic.Anthropic(base_url=server.url, api_key=key) as client:
            assert client.messages.create(**HELLO).content[0].text == "Hi"
    with anthropic.Anthropic(base_url=server.url, api_key="first") as client:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.create(**HELLO)
        assert refusal.value.body["type"] == "error" and refusal.value.request_id
    assert server.post(MESSAGES, HELLO, {"Authorization": "Bearer for-another", "x-api-key": KEYS[2]}).status == 200
    assert not any(key in server.log() + cluster.scheduler.log() for key in KEYS)


def test_a_key_with_many_requests_does_not_hold_up_another():
    keys = "--api-key", KEYS[0], "--api-key", KEYS[1]
    with scripted.cluster(gateway=keys, max_running=1) as cluster, ThreadPoolExecutor(8) as pool:
        server, worker = cluster.server, cluster.worker
        script = worker.say("Hi", hold_at=0)
        for _ in range(6):
            pool.submit(server.post, "/v1/completions", {"prompt": "greedy"})
        server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == 5, "a queue")
        modest = pool.submit(server.post, "/v1/completions", {"prompt": "modest"}, NO_KEY | {"x-api-key": KEYS[1]})
        server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == 6, "the other key")
        script.release.set()
        assert modest.result().status == 200
        assert "modest" in [worker.decode(request.prompt) for request in worker.requests[:3]]


def test_only_the_probes_and_the_console_need_no_key(server):
    routes = [(method, path) for path, item in server.get("/openapi.json").json()["paths"].items() for method in item]
    free = {path for method, path in routes if server.request(method.upper(), path, headers=NO_KEY).status != 401}
    assert len(routes) > 10 and free == {"/livez", "/readyz", "/health", "/", "/console/{file}"}
    assert server.get("/metrics", NO_KEY).status == 401
    assert server.get("/health", NO_KEY | {"x-api-key": KEYS[1]}).json()["workers"]
    # The client sends all of this before it reads.
    assert code_of(server.post(CHAT, b" " * LIMIT, NO_KEY)) == (401, "invalid_api_key")


@pytest.mark.parametrize("origin", ["https://example.com", "null", "http://127.0.0.1:1", f"{PAGE}.example.net"])
def test_a_foreign_page_drives_nothing(cluster, server, keyless, origin):
    admitted = len(cluster.worker.requests)
    for gateway in server, keyless:
        # A page can send text/plain without asking first.
        sent = gateway.post(CHAT, HELLO, {"Origin": origin, "Content-Type": "text/plain"})
        asked = gateway.request("OPTIONS", CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"})
        for reply in sent, asked:
            assert code_of(reply) == (403, "origin_not_allowed") and "Access-Control-Allow-Origin" not in reply.headers
    assert keyless.post(MESSAGES, HELLO, {"Origin": origin}).json()["error"]["type"] == "permission_error"
    assert len(cluster.worker.requests) == admitted


def test_an_allowed_page_and_the_servers_own_are_served(server, keyless):
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    asked = server.request("OPTIONS", CHAT, headers=asking | NO_KEY)
    assert (asked.status, asked.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    served, refused = (server.post(MESSAGES, HELLO, {"Origin": PAGE} | key) for key in ({}, NO_KEY))
    assert (served.status, refused.status) == (200, 401)
    for reply in asked, served, refused:
        assert (reply.headers["Access-Control-Allow-Origin"], reply.headers["Vary"]) == (PAGE, "origin")
    own = keyless.post(CHAT, HELLO, {"Origin": keyless.url})
    assert own.status == 200 and "Access-Control-Allow-Origin" not in own.headers
    assert keyless.post(CHAT, HELLO, {"Origin": PAGE}).status == 403


def test_a_rebound_name_drives_nothing(server, keyless):
    def status(gateway, name):
        host = f"{name}:{gateway.port}"
        return gateway.post(CHAT, HELLO, {"Host": host, "Origin": f"http://{host}"}).status

    assert [status(keyless, name) for name in ("localhost", "[::1]", "llm.example.org")] == [200, 200, 403]
    assert [status(server, name) for name in ("llm.example.org", "localhost.example.com")] == [200, 403]
    refusal = keyless.get("/health", {"Host": "example.com"})
    assert code_of(refusal) == (403, "host_not_allowed") and "--allow-host" in refusal.text


def test_a_gateway_is_on_loopback_and_warns_if_it_is_exposed_without_a_key(cluster, keyless):
    assert f"listens on 127.0.0.1:{keyless.port}" in keyless.log() and "anyone" not in keyless.log()
    for key, warns in ((), True), (("--api-key", KEYS[0]), False):
        with harness.Server("--scheduler", cluster.address, "--host", "0.0.0.0", *key, role="gateway") as exposed:
            exposed.wait_loaded()
            assert ("anyone who can reach" in exposed.log()) == warns


def test_the_limits_on_size_and_nesting_are_the_stated_ones(server, keyless):
    body = json.dumps(HELLO).encode()
    assert server.post(CHAT, body.ljust(LIMIT)).status == 200
    assert code_of(server.post(CHAT, body.ljust(LIMIT + 1))) == (413, "body_too_large")
    assert server.post(MESSAGES, body.ljust(LIMIT + 1)).json()["error"]["type"] == "request_too_large"
    chunked = head("Transfer-Encoding: chunked", f"x-api-key: {KEYS[0]}") + b"%x\r\n" % (7 * LIMIT) + b" " * 7 * LIMIT
    for data, status in (
        (head(f"Content-Length: {1 << 40}", "Expect: 100-continue", f"x-api-key: {KEYS[0]}"), b"413"),
        (chunked, b"413"),
        (head("X-Long: " + "x" * (128 << 10)), b"431"),
    ):
        with raw(server, data) as answer:
            assert answer.readline().split()[1] == status

    def nested(levels):
        return keyless.post(CHAT, body[:-1] + b', "extra": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}")

    assert (nested(127).status, code_of(nested(128))) == (200, (400, "invalid_request"))


def test_a_client_that_stalls_is_dropped_and_holds_up_nobody(keyless):
    with contextlib.ExitStack() as stack:
        stalls = b"", b"POST /v1/chat", head("Content-Length: 100") + b"{"
        silent, in_head, in_body = (stack.enter_context(raw(keyless, data)) for data in stalls)
        assert keyless.post(CHAT, HELLO).status == 200
        assert silent.read() == in_head.read() == b""
        answer = in_body.read()
        assert answer.startswith(b"HTTP/1.1 408") and b"upload_too_slow" in answer


def test_a_full_queue_says_when_to_retry_in_each_protocol(cluster, server):
    script = cluster.worker.say("Hi", hold_at=0)
    with ThreadPoolExecutor() as pool:
        try:
            held = [pool.submit(server.post, CHAT, HELLO) for _ in range(2)]
            server.wait_for_health(lambda health: health["scheduler"]["queued_requests"] == 1, "a full queue")
            for path, body in (CHAT, HELLO), (MESSAGES, HELLO), (RESPONSES, {"input": "Hello"}):
                reply = server.post(path, body | {"stream": True})
                assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
                assert reply.json()["error"]["type"] == "rate_limit_error"
        finally:
            script.release.set()
    assert [reply.result().status for reply in held] == [200, 200]


def test_no_log_level_shows_a_prompt_or_a_reply(cluster, server):
    secret = "a private matter"
    messages = [{"role": "user", "content": secret}]
    cluster.worker.say(secret)
    for path, body, status in (
        (CHAT, {"messages": messages, "stop": secret}, 200),
        (MESSAGES, HELLO | {"messages": messages, "system": secret, "stream": True}, 200),
        (RESPONSES, {"input": secret}, 200),
        ("/tokenize", {"prompt": secret}, 200),
        (f"/v1/completions?prompt={secret.replace(' ', '+')}", {"prompt": secret * 4000}, 400),
        (CHAT, {"messages": [{"role": secret, "content": secret}]}, 400),
        (CHAT, {"messages": messages, "model": secret}, 404),
        (CHAT, secret.encode(), 400),
    ):
        reply = server.post(path, body, {"x-request-id": secret})
        assert reply.status == status, reply.text
    harness.wait_until(lambda: reply.headers["x-request-id"] in server.log(), "the last request's line")
    logs = server.log() + cluster.scheduler.log()
    assert "private" not in logs and ", ".join(map(str, secret.encode())) not in logs
