"""Bad input, limits and the API key."""

import openai
import pytest

import harness

KEY = "open-sesame"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
NO_KEY = {"Authorization": None}


@pytest.fixture(scope="module")
def server(smollm2):
    flags = "--api-key", KEY, "--served-model-name", "small", "--num-tokens", 128, "--max-output-tokens", 3
    with harness.serve(*flags, model=smollm2) as server:
        yield server


def error_of(reply):
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"]
    return reply.status, error["code"], error["param"]


@pytest.mark.parametrize(
    ("path", "body", "code", "param"),
    [
        (CHAT, b"", "invalid_request", None),
        (CHAT, b'{"messages": ', "invalid_request", None),
        (CHAT, b"[]", "invalid_request", None),
        pytest.param(CHAT, b"[" * 100_000, "invalid_request", None, id="deep"),
        (COMPLETIONS, '{"prompt": "你好"}'.encode("gbk"), "invalid_request", None),
        (CHAT, {"messages": []}, "invalid_value", "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "4"}]}, "invalid_value", "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "invalid_value", "messages[0].content[0].type"),
        (CHAT, HELLO | {"temperature": 2.5}, "invalid_value", "temperature"),
        (CHAT, HELLO | {"top_p": "1"}, "invalid_value", "top_p"),
        (CHAT, HELLO | {"max_tokens": -1}, "invalid_value", "max_tokens"),
        (CHAT, HELLO | {"seed": 2**64}, "invalid_value", "seed"),
        (CHAT, HELLO | {"n": 0}, "invalid_value", "n"),
        (CHAT, HELLO | {"tools": [{"type": "function"}]}, "invalid_value", "tools[0].function.name"),
        (CHAT, HELLO | {"frequency_penalty": 2.5}, "invalid_value", "frequency_penalty"),
        (CHAT, HELLO | {"logit_bias": {"49152": 1}}, "invalid_value", "logit_bias"),
        (CHAT, HELLO | {"typical_p": 0.1}, "unsupported_parameter", "typical_p"),
        (COMPLETIONS, {}, "invalid_value", "prompt"),
        (COMPLETIONS, {"prompt": ""}, "invalid_value", "prompt"),
        (COMPLETIONS, {"prompt": []}, "invalid_value", "prompt"),
        (COMPLETIONS, {"prompt": [1, 49152], "echo": True}, "invalid_value", "prompt"),
        (COMPLETIONS, {"prompt": "word " * 200, "stream": True}, "context_length_exceeded", None),
        (COMPLETIONS, {"prompt": "word " * 1_000_000}, "context_length_exceeded", None),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_fault(server, path, body, code, param):
    assert error_of(server.post(path, body)) == (400, code, param)


def test_other_mistakes_have_the_same_shape(server):
    assert error_of(server.get("/v2/nothing")) == (404, "unknown_route", None)
    assert error_of(server.get("/v1/models/%ff")) == (404, "model_not_found", "model")
    assert error_of(server.post(CHAT, HELLO | {"model": "large"})) == (404, "model_not_found", "model")
    assert error_of(server.get(CHAT)) == error_of(server.post("/health", {})) == (405, "method_not_allowed", None)
    assert error_of(server.post(CHAT, b" " * (20 << 20))) == (413, "body_too_large", None)


def test_the_output_limit_is_a_default_and_not_a_cap(server):
    body = {"prompt": "Hello", "ignore_eos": True}
    assert server.post(COMPLETIONS, body).json()["usage"]["completion_tokens"] == 3
    assert server.post(COMPLETIONS, body | {"max_tokens": 5}).json()["usage"]["completion_tokens"] == 5


def test_the_advertised_context_can_be_filled_and_no_more(server):
    context = server.get("/v1/models").json()["data"][0]["max_model_len"]
    reply = server.post(COMPLETIONS, {"prompt": [100] * (context - 2), "max_tokens": 10**6, "ignore_eos": True}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (context, "length")
    assert error_of(server.post(COMPLETIONS, {"prompt": [100] * context})) == (400, "context_length_exceeded", None)


@pytest.mark.parametrize("header", [None, KEY, "Bearer ", f"Bearer {KEY[:-1]}", f"Bearer {KEY}!", f"Basic  {KEY}"])
def test_routes_need_the_key(server, header):
    for method, path in ("GET", "/v1/models"), ("POST", CHAT), ("POST", COMPLETIONS), ("GET", CHAT), ("GET", "/other"):
        reply = server.request(method, path, headers={"Authorization": header})
        assert error_of(reply) == (401, "invalid_api_key", None)


def test_the_client_is_let_in_by_its_key(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        assert client.chat.completions.create(model="small", temperature=0, **HELLO).choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


def test_probes_tell_strangers_only_the_status(server):
    health = server.health()
    for path in "/health", "/readyz":
        reply = server.get(path, NO_KEY)
        assert (reply.status, reply.json()) == (200, {"status": health["status"]})
    assert server.get("/livez", NO_KEY).status == 200

    (worker,) = health["workers"]
    assert [health["scheduler"]["pid"]] == [process.pid for process in server.children("scheduler")]
    assert [worker["pid"]] == [process.pid for process in server.children("worker")]
    assert {"id", "device", "status", "reason", "active_requests"} < set(worker)
    assert worker["kernels"] and all(set(k) == {"op", "format", "chosen", "rejected"} for k in worker["kernels"])


def test_neither_prompts_nor_the_key_are_logged(server):
    assert server.post(COMPLETIONS, {"prompt": "a private matter"}).status == 200
    assert server.post(COMPLETIONS, {"prompt": "a private matter " * 100}).status == 400
    assert "private matter" not in server.log() and KEY not in server.log()
