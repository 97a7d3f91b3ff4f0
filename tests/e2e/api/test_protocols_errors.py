"""How each protocol refuses, fails and waits."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
import protocols
from protocols import ERRORS, HELLO, PROTOCOLS, ROUTES, Answer
from scripted import pb

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
CONTEXT = 1000
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@pytest.fixture(scope="module")
def served():
    with protocols.serve("--api-key", "sesame", "--stream-keep-alive", 1, context=CONTEXT) as served:
        yield served


def refusal(clients, protocol, stream=False, **fields):
    """The status and the error that a client raises for, having checked that it has the protocol's shape."""
    with pytest.raises(ERRORS) as raised:
        clients.ask(protocol, stream, **fields)
    response = raised.value.response
    body = response.json()
    if protocol == "messages":
        assert (body.pop("type"), body["error"]["type"]) == ("error", ANTHROPIC_TYPES[response.status_code])
    assert set(body) == {"error"} and ("retry-after" in response.headers) == (response.status_code == 429)
    return response.status_code, body["error"]


@each_protocol
def test_every_status_has_the_protocols_shape(served, protocol):
    cluster, clients = served

    def outcome(clients, **fields):
        status, error = refusal(clients, protocol, **fields)
        return status, error["code"]

    with protocols.Clients(cluster.server.url, "wrong") as strangers:
        assert outcome(strangers) == (401, "invalid_api_key")
    assert outcome(clients, top_p=2) == (400, "invalid_value")
    assert outcome(clients, model="other", stream=True) == (404, "model_not_found")
    assert outcome(clients, user="a" * (9 << 20)) == (413, "body_too_large")
    cluster.worker.say("", failure="logits are not finite")
    assert outcome(clients) == (500, "internal_error")


@each_protocol
def test_a_full_queue_and_a_broken_worker_have_the_protocols_shape(protocol):
    with protocols.serve(scheduler=["--max-queued-requests", 1], max_running=1) as (cluster, clients):
        cluster.worker.say("Hello", first_pause=harness.TIMEOUT)
        with contextlib.ExitStack() as streams:
            for _ in range(2):
                streams.enter_context(cluster.server.open("POST", "/v1/completions", {"prompt": "a", "stream": True}))
            assert refusal(clients, protocol, stream=True)[0] == 429
        cluster.worker.set_status(health=pb.HEALTH_UNAVAILABLE, reason="no kernel", remedy="enable one")
        cluster.server.wait_for_health(lambda health: health["status"] == "unavailable", "the worker to give up")
        status, error = refusal(clients, protocol, stream=True)
        assert (status, error["message"]) == (503, "no kernel; remedy: enable one")


def test_more_choices_than_the_queue_can_hold_are_refused_by_name():
    with protocols.serve(scheduler=["--max-queued-requests", 1], max_running=1) as (cluster, _):
        cluster.worker.say("Hello", first_pause=harness.TIMEOUT)
        reply = cluster.server.post("/v1/completions", {"prompt": "a", "n": 4})
        error = reply.json()["error"]
        assert (reply.status, error["param"]) == (429, "n") and "lower `n`" in error["message"]


def test_half_a_surrogate_pair_is_read_as_the_replacement_character(served):
    cluster = served[0]
    cluster.worker.say("Hello")
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"text": "cut \\ud83d"}'}}
    messages = [{"role": "user", "content": "cut \ud83d"}]
    history = [
        *messages,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    for route, body, cuts in [
        ("/v1/chat/completions", {"messages": history}, 2),
        ("/v1/messages", {"messages": messages, "max_tokens": 9}, 1),
        ("/v1/responses", {"input": messages}, 1),
    ]:
        assert cluster.server.post(route, body).status == 200
        assert cluster.worker.last_prompt.count("cut \ufffd") == cuts


def test_anthropic_routes_have_its_shape_without_its_headers(served):
    server = served[0].server
    for reply, status in (server.get("/v1/messages"), 405), (server.post("/v1/messages/batches", {}), 404):
        assert (reply.status, reply.json()["type"]) == (status, "error")


@each_protocol
def test_a_failure_in_the_stream_makes_the_client_raise(served, protocol):
    cluster, clients = served
    cluster.worker.say("Hel", failure="logits are not finite")
    with pytest.raises(ERRORS, match="logits are not finite"):
        clients.ask(protocol, stream=True)
    last = list(cluster.server.stream(ROUTES[protocol], protocols.body(protocol)))[-1]
    assert last.get("type") == {"chat": None, "responses": "response.failed", "messages": "error"}[protocol]


@each_protocol
@pytest.mark.parametrize("length", [CONTEXT, 4_000_000])
def test_a_prompt_that_cannot_fit_is_refused_before_the_stream(served, protocol, length):
    cluster, clients = served
    admitted = len(cluster.worker.requests)
    status, error = refusal(
        clients, protocol, protocol != "responses", messages=[{"role": "user", "content": "a" * length}]
    )
    assert (status, error["code"], len(cluster.worker.requests)) == (400, "context_length_exceeded", admitted)
    if protocol == "messages":
        tokens, limit = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
        assert int(tokens) == pytest.approx(length, rel=0.05) and int(limit) == CONTEXT - 1
    else:
        assert f"maximum context length is {CONTEXT} tokens" in error["message"]


def test_codex_reads_an_overflow_from_the_stream(served):
    cluster, clients = served
    last = list(cluster.server.stream(ROUTES["responses"], {"input": "a " * 9000}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(ERRORS, match=f"maximum context length is {CONTEXT} tokens"):
        clients.ask("responses", stream=True, messages="a " * 9000)


def places(protocol, part):
    """Each place in a protocol's history that has content, holding `part`."""
    for role in "system", "user", "assistant":
        yield {"messages": [*HELLO, {"role": role, "content": [part]}, *HELLO]}
    if protocol == "chat":
        yield {"messages": [*HELLO, {"role": "tool", "tool_call_id": "1", "content": [part]}]}
    elif protocol == "responses":
        yield {"messages": [part, *HELLO]}
        yield {"messages": [*HELLO, {"type": "reasoning", "content": [part]}]}
        for kind in "function_call_output", "custom_tool_call_output":
            yield {"messages": [*HELLO, {"type": kind, "call_id": "1", "output": [part]}]}
    else:
        yield {"system": [part]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}, part]}
        yield {"messages": [{"role": "user", "content": [result]}]}


@pytest.mark.parametrize(
    ("protocol", "kinds", "counter"),
    [
        ("chat", ["image_url", "input_audio", "file"], "/tokenize"),
        ("responses", ["input_image", "input_audio", "input_file"], "/v1/responses/input_tokens"),
        ("messages", ["image", "document"], "/v1/messages/count_tokens"),
    ],
)
def test_only_an_image_in_the_users_newest_message_is_refused(served, protocol, kinds, counter):
    cluster, clients = served
    cluster.worker.say("Hello")
    key = "input" if protocol == "responses" else "messages"
    for kind in kinds:
        part = {"type": kind, "text": "a caption"}
        newest = [*HELLO, {"role": "user", "content": [part]}]
        if "image" in kind:
            for route in ROUTES[protocol], counter:
                reply = cluster.server.post(route, protocols.body(protocol, newest))
                error = reply.json()["error"]
                assert (reply.status, error["param"]) == (400, f"{key}[1].content[0].type")
        else:
            assert kind in clients.ask(protocol, messages=newest).notice
        for stream, fields in zip(itertools.cycle([False, True]), places(protocol, part)):
            assert kind in clients.ask(protocol, stream, **fields).notice
            assert f"[{kind} omitted" in cluster.worker.last_prompt
            assert cluster.server.post(counter, protocols.body(protocol, **fields)).status == 200


@each_protocol
def test_other_servers_fields_are_honoured_or_refused_by_name(served, protocol):
    cluster, clients = served
    cluster.worker.say("Hello")
    changing = {"top_n_sigma": 1.5, "lora": [{"id": 0, "scale": 1}], "num_beams": 4, "stop_regex": "a+"}
    changing |= {"output_format": {"type": "json_object"}} if protocol != "messages" else {"truncation": "auto"}
    for name, value in changing.items():
        status, error = refusal(clients, protocol, **{name: value})
        assert (status, error["code"], error["param"]) == (400, "unsupported_parameter", name)
    for outer, name, value in (
        ("options", "temperature", 0),
        ("parameters", "watermark", True),
        ("reasoning", "exclude", True),
    ):
        assert refusal(clients, protocol, **{outer: {name: value}})[1]["param"] == f"{outer}.{name}"
    neutral = {"top_n_sigma": -1, "lora": [], "num_beams": 1, "mirostat_tau": 5, "options": {"num_ctx": 2048}}
    for do_sample, temperature in (True, 0.5), (False, 0):
        assert clients.ask(protocol, do_sample=do_sample, temperature=0.5, **neutral) == Answer(text="Hello")
        assert cluster.worker.last.sampling.temperature == temperature


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [999]}, "tokens"),
        ("/v1/messages", {"messages": HELLO, "tool_choice": {"type": "any"}}, "tool_choice"),
        ("/v1/messages", {"messages": HELLO, "logit_bias": {"999": 1}}, "logit_bias"),
        (
            "/v1/responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": 7}}}},
            "text.format",
        ),
    ],
)
def test_a_400_names_the_parameter(served, route, body, param):
    reply = served[0].server.post(route, body)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param)


def test_a_stream_is_kept_alive_while_a_call_is_held_back(served):
    cluster, clients = served
    script = cluster.worker.say(protocols.call("time", city="Oslo"), hold_at=9)
    signs = {"chat": b": keep-alive", "responses": b"event: response.in_progress", "messages": b"event: ping"}
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as streams:
        streams.callback(script.release.set)
        answers = [pool.submit(clients.ask, p, True, tools=protocols.tools(p, "time")) for p in PROTOCOLS]
        harness.wait_until(lambda: len(cluster.worker.running) == len(PROTOCOLS), "the clients to wait")
        bodies = {p: protocols.body(p, stream=True, tools=protocols.tools(p, "time")) for p in PROTOCOLS}
        opened = {p: streams.enter_context(cluster.server.open("POST", ROUTES[p], bodies[p])) for p in PROTOCOLS}
        for protocol, lines in opened.items():
            # A response opens with one such event.
            for _ in range(2 if protocol == "responses" else 1):
                assert any(line.startswith(signs[protocol]) for line in lines)
    expected = Answer(calls=[("time", {"city": "Oslo"})], finish="tool_calls")
    assert [answer.result() for answer in answers] == [expected] * len(PROTOCOLS)
