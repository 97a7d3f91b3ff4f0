"""What a client's history holds never locks its conversation, in any protocol."""

import base64
import contextlib
import functools
import json
from pathlib import Path

import pytest

import chat_templates
import protocols
import scripted
from protocols import HELLO, PROTOCOLS, ROUTES

CASES = Path(__file__).parent / "cases/history"
# For each case that needs a notice, words of it. Other cases have none.
NOTICES = {
    "bad-arguments-in-history": dict.fromkeys(
        ["cut-off arguments", "null", "a list", "encoded twice", "Responses"], "no JSON object"
    ),
    "reasoning-part-in-history": {
        "Responses: web_search_call in history": "web_search_call",
        "Responses: item_reference": "item_reference",
        "Responses: image_generation listed beside own tools": "image_generation",
        "Messages: server_tool_use in history": "server_tool_use",
    },
    "no-user-turn": {
        "qwen3_6: system, call, result": "a user's message first",
        "qwen3_8: system, call, result": "a user's message first",
        "system alone": "a user's message first",
        "Messages: only a tool result": "a user's message first",
        "gptoss: result whose call was trimmed": "answers no call",
        "assistant greets first": "a user's message first",
        "empty assistant turn": "an empty message",
    },
    "old-image": {"image in an earlier tool result": "image", "Responses: image in an earlier output": "input_image"},
}


def read(name):
    return json.loads((CASES / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def load():
    with contextlib.ExitStack() as stack:

        def start(name):
            return stack.enter_context(scripted.cluster(chat_templates.model_metadata(chat_templates.source(name))))

        yield functools.cache(start)


@pytest.fixture(scope="module")
def served():
    with protocols.serve() as (cluster, clients):
        yield cluster, clients


def notice_of(reply):
    assert reply.status == 200, reply.text
    return reply.json().get("choices", [reply.json()])[0].get("notice")


@pytest.mark.parametrize("file", NOTICES)
def test_the_reported_histories_are_answered(load, file):
    for case in read(file):
        cluster = load(case["template"])
        cluster.worker.say(case["says"])
        reply = cluster.server.post(case["path"], case["body"])
        words = NOTICES[file].get(case["name"]) or NOTICES[file].get(f"{case['template']}: {case['name']}")
        notice = notice_of(reply)
        assert words in (notice or "") if words else notice is None, (case["name"], notice)
        assert "Fine." in reply.text or case["name"] == "count_tokens"


@pytest.mark.parametrize(
    ("file", "protocol", "prompt", "notice"),
    [
        ("assistant-first", "chat", "Be brief. [/INST]Hello</s>[INST] Hi", None),
        ("claude-image-result", "messages", "[image omitted: this model cannot read it]", "image"),
        ("codex-view-image", "responses", "[input_image omitted: this model cannot read it]", "input_image"),
        ("codex-image-generation", "responses", '"shell"', "image_generation"),
        ("anthropic-text-document", "messages", "[INST] Hello [/INST]", None),
    ],
)
def test_the_reported_requests_are_answered(load, file, protocol, prompt, notice):
    cluster = load("mistral_v3")
    cluster.worker.say("Fine.")
    given = notice_of(cluster.server.post(ROUTES[protocol], read(file)))
    assert prompt in cluster.worker.last_prompt and (notice in given if notice else given is None)


def test_the_model_reads_what_was_mended(load):
    cluster = load("qwen3_6")
    cases = {case["name"]: case for file in NOTICES for case in read(file)}
    for name, words in [
        ("cut-off arguments", '<parameter=invalid_arguments>\n{"cmd": "ls\n</parameter>'),
        ("encoded twice", "<parameter=cmd>\nls\n</parameter>"),
        ("plain-text document", "<tool_response>\nhello\n</tool_response>"),
        ("search_result, all text", "<tool_response>\nb\na\nc\n</tool_response>"),
        ("thinking part", "<think>\nAdd them.\n</think>\n\nFour."),
        ("reasoning part", "<think>\nAdd them.\n</think>\n\nFour."),
    ]:
        body = cases[name]["body"] | {"chat_template_kwargs": {"preserve_thinking": True}}
        assert cluster.server.post(cases[name]["path"], body).status == 200 and words in cluster.worker.last_prompt


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_results_go_back_under_their_own_calls(load, served, protocol):
    cluster, clients = served
    cluster.worker.say(protocols.call("time", city="Oslo") + protocols.call("time", city="Cairo"))
    answer = clients.ask(protocol, tools=protocols.tools(protocol, "time"))
    answer.call_ids.reverse()
    messages = HELLO + protocols.results(protocol, answer, "in Cairo", "in Oslo")
    qwen = load("qwen3_6")
    assert qwen.server.post(ROUTES[protocol], protocols.body(protocol, messages)).status == 200
    assert qwen.worker.last_prompt.index("in Oslo") < qwen.worker.last_prompt.index("in Cairo")


def test_a_result_finds_its_call_across_other_messages(load):
    cluster = load("qwen3_6")
    question, calling, cairo, oslo = read("results-out-of-order")["messages"]
    for late in [cairo, oslo], [cairo, {"role": "user", "content": "Hurry"}, oslo]:
        assert cluster.server.post(ROUTES["chat"], {"messages": [question, calling, *late]}).status == 200
        assert "-5 C\n</tool_response>\n<tool_response>\n35 C" in cluster.worker.last_prompt


def test_older_forms_of_chat_history_are_read(served):
    cluster, clients = served
    cluster.worker.say("Fine.")
    notes = {"filename": "notes.txt", "file_data": f"data:text/plain;base64,{base64.b64encode(b'Buy milk').decode()}"}
    messages = [
        {"role": "user", "content": [{"type": "file", "file": notes}], "images": ["AAAA"]},
        {"role": "assistant", "function_call": {"name": "old", "arguments": "{}"}},
        {"role": "function", "name": "old", "content": {"sum": 3}},
        {"role": "assistant", "content": None, "refusal": "I will not.", "audio": {"id": "1"}},
        *HELLO,
    ]
    assert "audio" in clients.ask("chat", True, messages=messages).notice
    expected = ["notes.txt\nBuy milk[images omitted", '"name": "old"', '{"sum":3}', "I will not.[audio omitted"]
    assert [words for words in expected if words not in cluster.worker.last_prompt] == []
