"""Requests in the shapes that Claude Code 2.1, Codex 0.177, OpenCode 1.19 and Open WebUI send."""

import pytest

import protocols
from protocols import MODEL, ROUTES, SCHEMA, Answer, call

CACHED = {"cache_control": {"type": "ephemeral"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}


@pytest.fixture(scope="module")
def served():
    with protocols.serve("--api-key", "sesame") as (cluster, clients):
        yield cluster.server, cluster.worker, clients


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_claude_code(served):
    _, worker, clients = served
    messages = [
        {"role": "user", "content": [text("A reminder"), text("What time is it?")]},
        {"role": "system", "content": [text("The shell is bash") | CACHED], "output_config": {"effort": "medium"}},
    ]
    search, weather = protocols.tools("messages", "search", "weather")
    usual = {
        "model": "claude-opus-5",
        "max_tokens": 128_000,
        "tools": [search, weather | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "1"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["claude-code-20250219"],
    }

    def ask(nonce):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"), text("Be an agent.") | CACHED]
        with clients.anthropic.beta.messages.stream(**usual, system=system, messages=messages) as events:
            return events.get_final_message(), worker.last_prompt

    worker.say("<think>Hm</think>" + call("search", city="weather"))
    (reply, prompt), (_, again) = ask(1), ask(2)
    assert prompt == again and "system\nBe an agent.<" in prompt and "Effort: medium" in prompt
    assert "A reminder\n\nWhat time is it?" in prompt and "The shell is bash" in prompt
    assert "Looks up the weather" not in prompt and "web_search" not in prompt
    assert (reply.model, reply.stop_reason) == (MODEL, "tool_use")

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    messages.append({"role": "assistant", "content": reply.content})
    messages.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": reply.content[1].id, "content": found}]}
    )
    worker.say(call("weather", city="Oslo"))
    reply, prompt = ask(3)
    assert prompt.startswith(again) and "Looks up the weather" in prompt and reply.content[0].input == {"city": "Oslo"}


@pytest.mark.parametrize("stream", [False, True])
def test_codex(served, stream):
    _, worker, clients = served
    (time,) = protocols.tools("responses", "time")
    patch = {"type": "custom", "name": "patch", "description": "Edits", "format": GRAMMAR}
    spaces = [{"name": "functions", "tools": [patch]}, {"name": "clock", "tools": [time | {"strict": False}]}]
    tools = [{"type": "namespace", "description": "", **space} for space in spaces]
    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools},
        {"type": "message", "role": "developer", "content": [text("Be an agent.", "input_text")]},
        {"type": "message", "role": "user", "content": [text("Fix it", "input_text")]},
    ]
    usual = {
        "model": "gpt-5.1-codex",
        "instructions": "You write code.",
        "tools": [{"type": "web_search"}, {"type": "tool_search", "execution": "client", "parameters": SCHEMA}],
        "tool_choice": "auto",
        "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"turn_id": "1"},
    }
    calls = call("patch", input='-a\n+"b"') + call("clock__time", city="Oslo") + call("tool_search", city="weather")
    worker.say(f"<think>Hm</think>{calls}")
    answer, prompt = clients.ask("responses", stream, messages=items, **usual), worker.last_prompt
    assert all(words in prompt for words in ("You write code.", "brief", "Be an agent.", GRAMMAR["definition"]))
    assert "web_search" not in prompt and [tool.type for tool in answer.raw.tools] == ["tool_search"]
    thought, custom, function, search = answer.raw.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '-a\n+"b"')
    assert (function.namespace, function.name, search.arguments) == ("clock", "time", {"city": "weather"})

    items += [{"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}, *answer.turn[1:]]
    items += [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": [text("Done", "input_text")]},
        {"type": "function_call_output", "call_id": function.call_id, "output": "Noon"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": protocols.tools("responses", "weather")},
    ]
    worker.say(call("weather", city="Oslo"))
    assert clients.ask("responses", stream, messages=items, **usual).calls == [("weather", {"city": "Oslo"})]
    assert worker.last_prompt.startswith(f"{prompt}<think>Hm</think>{calls}<|im_end|>\n<|im_start|>tool\n")
    assert f"{custom.call_id}: Done" in worker.last_prompt and "Looks up the weather" in worker.last_prompt


def test_opencode_and_open_webui(served):
    _, worker, clients = served
    worker.say("A title")
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "user")]
    tools = {"tools": protocols.tools("chat", "bash"), "tool_choice": "auto"}
    sliders = {"repeat_penalty": 1.5, "min_p": 0.25, "top_k": 40, "logit_bias": {"5": 100}, "num_ctx": 2048}
    answer = clients.ask("chat", True, messages=messages, limit=32_000, reasoning_effort="medium", **tools, **sliders)
    assert answer == Answer(text="A title") and worker.last.penalties.repetition == 1.5


@pytest.mark.parametrize("protocol", protocols.PROTOCOLS)
def test_only_the_agents_routes_take_a_hosted_models_name(served, protocol):
    server, worker, _ = served
    worker.say("Hello")
    for name, hosted in ("claude-haiku-4-5", True), ("gpt-5", True), ("gpt-oss-20b", False), ("scriptde", False):
        reply = server.post(ROUTES[protocol], protocols.body(protocol, model=name))
        assert (reply.status, reply.json().get("model")) == (
            (200, MODEL) if hosted and protocol != "chat" else (404, None)
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", protocols.PROTOCOLS)
def test_long_numbers_reach_the_client_and_come_back_as_the_model_wrote_them(served, protocol, stream):
    _, worker, clients = served
    numbers = {"id": 123456789012345678901234567890, "more": [-(2**63) - 1, 2**64 - 1, 0.38595771669529844]}
    tools = protocols.tools(protocol, "weather")
    worker.say(call("weather", **numbers))
    answer = clients.ask(protocol, stream, tools=tools)
    assert answer.calls == [("weather", numbers)]
    clients.ask(protocol, tools=tools, messages=protocols.HELLO + protocols.results(protocol, answer, "Rain"))
    assert call("weather", **numbers) in worker.last_prompt


@pytest.mark.parametrize("protocol", protocols.PROTOCOLS)
def test_a_decimal_that_no_float_holds_reaches_the_client(served, protocol):
    server, worker, _ = served
    worker.say(call("weather", x=0).replace("0", "0.12345678901234567890123"))
    reply = server.post(ROUTES[protocol], protocols.body(protocol, tools=protocols.tools(protocol, "weather")))
    assert "0.12345678901234567890123" in reply.text


def test_ids_and_texts_that_a_client_sends_as_numbers_are_read_as_text(served):
    _, worker, clients = served
    calls = [{"id": number, "function": {"name": "weather", "arguments": "{}"}} for number in (1, 2)]
    results = [{"role": "tool", "tool_call_id": number, "content": [text(number * 11)]} for number in (2, 1)]
    worker.say("Fine.")
    clients.ask("chat", messages=[*protocols.HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert worker.last_prompt.index("1: 11") < worker.last_prompt.index("2: 22")
