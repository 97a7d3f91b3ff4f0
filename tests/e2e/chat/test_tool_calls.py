"""A tool call means what the model wrote. Each case has a published template, what the model says and what it means."""

import contextlib
import functools
import json
from pathlib import Path

import openai
import pytest

import chat_templates
import scripted

FILES = sorted((Path(__file__).parent / "cases/tool-calls").glob("*.json"))
CASES = {f"{file.stem}: {it['name']}: {it['template']}": it for file in FILES for it in json.loads(file.read_text())}
QUESTION = {"model": "scripted", "messages": [{"role": "user", "content": "Go ahead."}]}


@pytest.fixture(scope="module")
def load():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            cluster = stack.enter_context(scripted.cluster(chat_templates.model_metadata(chat_templates.source(name))))
            return cluster.worker, openai.OpenAI(base_url=f"{cluster.server.url}/v1", api_key="none", max_retries=0)

        yield start


def meaning(messages):
    """Of a whole message, or of a stream's deltas."""
    calls = {}
    for message in messages:
        for place, call in enumerate(message.tool_calls or []):
            whole = calls.setdefault(getattr(call, "index", place), {"name": call.function.name, "arguments": ""})
            whole["arguments"] += call.function.arguments or ""
    return {
        "reasoning": "".join(getattr(message, "reasoning_content", None) or "" for message in messages),
        "text": "".join(message.content or "" for message in messages),
        "calls": [call | {"arguments": json.loads(call["arguments"])} for call in calls.values()],
    }


@pytest.mark.parametrize("name", CASES)
def test_a_reply_means_what_the_model_wrote(load, name):
    case = CASES[name]
    worker, client = load(case["template"])
    worker.say(case["says"], tokens_per_report=16)
    body = QUESTION | {"tools": case["tools"] or openai.omit}
    choice = client.chat.completions.create(**body).choices[0]
    assert meaning([choice.message]) == case["means"]
    assert choice.finish_reason == ("tool_calls" if case["means"]["calls"] else "stop")
    chunks = client.chat.completions.create(**body, stream=True)
    assert meaning([choice.delta for chunk in chunks for choice in chunk.choices]) == case["means"]


@pytest.mark.parametrize("template", ["gptoss", "qwen3_6", "qwen3_coder"])
@pytest.mark.parametrize("root", ["oneOf", "allOf", "$ref"])
def test_the_model_is_shown_the_arguments_of_a_union(load, template, root):
    worker, client = load(template)
    worker.say("Fine.")
    client.chat.completions.create(**QUESTION, tools=CASES[f"root-union-schema: {root} at the root: qwen3_6"]["tools"])
    assert "ticket" in worker.last_prompt and ("limit" in worker.last_prompt) == (root == "oneOf")
    if (template, root) == ("gptoss", "oneOf"):
        assert 'mode: "open" | "list",\nticket?: string,' in worker.last_prompt
