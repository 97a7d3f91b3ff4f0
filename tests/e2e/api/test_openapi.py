"""The served description is valid, names every route, and fits real requests and replies."""

import re

import jsonschema
import openapi_spec_validator
import pytest

import harness
import protocols
from protocols import PROTOCOLS, ROUTES, call

JSON, EVENTS = "application/json", "text/event-stream"


@pytest.fixture(scope="module")
def cluster():
    with protocols.serve() as (cluster, _):
        yield cluster


@pytest.fixture(scope="module")
def description(cluster):
    return cluster.server.get("/openapi.json").json()


def closed(schema):
    """The same, but refusing any field that it does not describe."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closure = {"additionalProperties": False} if "properties" in schema else {}
    return closure | {key: closed(value) for key, value in schema.items()}


@pytest.fixture(scope="module")
def check(cluster, description):
    """Makes a request, checks it and its reply against the description, and returns the status."""
    strict = closed(description)

    def validate(value, document, content, kind=JSON):
        schema = content["content"][kind]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    def check(route, body=None, path=None, headers=None):
        method = "get" if body is None else "post"
        operation = strict["paths"][route][method]
        if body and body.get("stream"):
            status, values, kind = 200, list(cluster.server.stream(route, body)), EVENTS
        else:
            reply = cluster.server.request(method.upper(), path or route, body, headers)
            status, values, kind = reply.status, [reply.json()], reply.headers["Content-Type"]
        if body and status == 200:
            validate(body, description, description["paths"][route][method]["requestBody"])
        fallback = strict["components"]["responses"][operation["responses"]["default"]["$ref"].split("/")[-1]]
        assert values
        for value in values:
            validate(value, strict, operation["responses"].get(str(status), fallback), kind)
        return status

    return check


def test_it_is_valid_openapi(description):
    openapi_spec_validator.validate(description)
    assert description["info"]["version"] in harness.run("--version").stdout


def test_it_names_the_routes_that_the_gateway_has(cluster, description):
    sources = "".join(
        path.read_text().split("#[cfg(test)]\nmod tests")[0] for path in harness.ROOT.glob("gateway/src/**/*.rs")
    )
    routes = {route.replace("{*", "{") for route in re.findall(r'\.route\(\s*"([^"]+)"', sources)}
    assert routes == set(description["paths"])
    for route, methods in description["paths"].items():
        if "{" not in route:
            answered = {m for m in ("get", "post") if cluster.server.request(m.upper(), route).status not in (404, 405)}
            assert answered == set(methods), route


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_conversations_fit(cluster, check, protocol, stream):
    tools = protocols.tools(protocol, "time") + [{"type": "custom", "name": "patch"}] * (protocol == "responses")
    extras = {"chat": {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}, "responses": {"top_logprobs": 1}}
    body = protocols.body(protocol, stream=stream, tools=tools, **extras.get(protocol, {}))
    cluster.worker.say("<think>A</think>B" + call("time", city="C") + call("patch", input="D") * (len(tools) > 1))
    assert check(ROUTES[protocol], body) == 200
    assert check(ROUTES[protocol], protocols.body(protocol, stream=stream, limit=2)) == 200
    cluster.worker.say("A", failure="it broke")
    assert check(ROUTES[protocol], body) == (200 if stream else 500)


def test_the_other_routes_fit(cluster, check):
    cluster.worker.say("é")
    completion = {"prompt": "ab", "echo": True, "logprobs": 1, "n": 2, "stream_options": {"include_usage": True}}
    for route, body in [
        ("/v1/completions", completion),
        ("/v1/completions", completion | {"stream": True}),
        ("/v1/responses/input_tokens", {"input": "a"}),
        ("/v1/messages/count_tokens", {"messages": protocols.HELLO}),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}),
        ("/tokenize", {"messages": protocols.HELLO}),
        ("/detokenize", {"tokens": [97]}),
        *((probe, None) for probe in ("/livez", "/readyz", "/health")),
    ]:
        assert check(route, body) == 200
    for headers in {}, {"anthropic-version": "2023-06-01"}:
        assert check("/v1/models", headers=headers) == 200
        assert check("/v1/models/{name}", path=f"/v1/models/{protocols.MODEL}", headers=headers) == 200
    assert check("/v1/models/{name}", path="/v1/models/other") == 404
