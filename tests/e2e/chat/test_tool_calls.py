"""A tool call means what the model wrote. Each case has a published template, what the model says and what it means."""

import contextlib
import functools
import json
import re
from pathlib import Path

import openai
import pytest

import chat_templates
import scripted

FILES = sorted((Path(__file__).parent / "cases/tool-calls").glob("*.json"))
CASES = {f"{file.stem}: {it['name']}: {it['template']}": it for file in FILES for it in json.loads(file.read_text())}
MEANT = [call["arguments"] for case in CASES.values() for call in case["means"]["calls"]]
NO_STRINGS = {key for arguments in MEANT for key, value in arguments.items() if not isinstance(value, str)}
QUESTION = {"model": "scripted", "messages": [{"role": "user", "content": "Go ahead."}]}


def as_tags(says, outer, space=""):
    says = re.sub(r"<function=(\w+)>", rf'<{space}invoke name="\1">', says).replace("</function>", f"</{space}invoke>")
    says = re.sub(r"<parameter=(\w+)(>\n?)?", lambda it: f'<{space}parameter name="{it[1]}"{">" * bool(it[2])}', says)
    return (
        says.replace("\n</parameter>", f"</{space}parameter>")
        .replace("\n</text>", "</text>")
        .replace("tool_call>", outer)
    )


def as_minimax(says):
    return as_tags(says, "minimax:tool_call>")


def as_glm(says):
    says = re.sub(r"\n<function=(\w+)>\n", r"\1", says).replace("</function>\n", "").replace("</function>", "")
    says = re.sub(r"\n?<parameter=(\w+)(>\n?|\n)", r"<arg_key>\1</arg_key><arg_value>", says)
    return re.sub(r"\n?</(tool_call|text)>", r"</\1>", re.sub(r"\n</parameter>\n?", "</arg_value>", says))


def as_muse(says):
    thought, answer = says.split("\n</think>\n\n")
    text, *calls = re.split(r"\s*(?<!```xml\n)(?=<tool_call>\n)", answer)
    messages = [f" to=self<|message|>{thought}", *[f" to=user<|message|>{text}"] * bool(text)]
    messages += [f" to={re.findall('<function=(.+)>', call)[0]}<|message|>{call}" for call in calls if call]
    return as_tags("<|eom|><|start|>assistant".join(messages), "atem:function_calls>", "atem:")


def as_gemma(says):
    """Only strings have quotes."""
    says = re.sub(rf"<parameter=({'|'.join(NO_STRINGS)})>\n(.*?)\n</parameter>", r"<bare>\1:\2", says, flags=re.DOTALL)
    says = re.sub(r"<parameter=(\w+)(>?)\n", lambda it: f'<bare>{it[1]}{":" * len(it[2])}<|"|>', says)
    says = re.sub(r"<function=(\w+)>\n<bare>", r"call:\1{", says).replace("\n<bare>", ",")
    says = says.replace("\n</parameter>", '<|"|>').replace("\n</function>", "}").replace("}\ncall:", "}call:")
    says = re.sub(r"\n(</tool_call>)|(<tool_call>)\n", r"\1\2", says)
    says = says.replace("<tool_call>", "<|tool_call>").replace("</tool_call>", "<tool_call|>")
    return says.replace("</think>", "<channel|>")


def respelled(template, respell, files):
    """Those of Qwen's cases that have tags, in another format, where they mean the same."""
    for name, case in list(CASES.items()):
        reasons = case["template"] == "qwen3_6"
        if name.startswith(files) and case["template"] in ("qwen3_6", "qwen3_coder") and '{"name"' not in case["says"]:
            says = case["says"] if reasons else f"Hm.\n</think>\n\n{case['says']}"
            thought, text = case["means"]["reasoning"] if reasons else "Hm.", case["means"]["text"]
            if respell is as_muse:
                text = as_tags(text, "atem:function_calls>", "atem:")
                text = respell(says).split("assistant", 1)[1] if "key twice" in name else text
            else:
                thought, text = respell(thought), respell(text)
            says = "<|channel>thought\n" * (respell is as_gemma) + respell(says)
            means = case["means"] | {"reasoning": thought, "text": text}
            yield f"{name} as {template}", case | {"template": template, "says": says, "means": means}


SHARED = ("dropped-", "python-", "quoted-", "root-", "call-without-opener: control")
CASES |= {
    **dict(respelled("MiniMax-M2", as_minimax, ("",))),
    **dict(respelled("glm4_7", as_glm, SHARED)),
    **dict(respelled("muse_glimmer_v2", as_muse, SHARED)),
    **dict(respelled("gemma4_v10", as_gemma, ("",))),
}
# Gemma's closing quote is one token, which cannot be misspelt.
del CASES["dropped-parameter-closer: closer misspelt: qwen3_6 as gemma4_v10"]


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


@pytest.mark.parametrize("template", ["gptoss", "qwen3_6", "qwen3_coder", "gemma4_v10"])
@pytest.mark.parametrize("root", ["oneOf", "allOf", "$ref"])
def test_the_model_is_shown_the_arguments_of_a_union(load, template, root):
    worker, client = load(template)
    worker.say("Fine.")
    client.chat.completions.create(**QUESTION, tools=CASES[f"root-union-schema: {root} at the root: qwen3_6"]["tools"])
    assert "ticket" in worker.last_prompt and ("limit" in worker.last_prompt) == (root == "oneOf")
    if (template, root) == ("gptoss", "oneOf"):
        assert 'mode: "open" | "list",\nticket?: string,' in worker.last_prompt
