"""Asks one question through any protocol's official client, and gives the answer in one form.

The clients validate strictly, and a streamed answer is the one that their own accumulators put together.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai

import scripted

MODEL = "scripted"
PROTOCOLS = ("chat", "responses", "messages")
ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
ERRORS = (openai.APIError, anthropic.APIError)
HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

# A model that reasons unless it is told not to, and that calls tools with JSON between tags.
TEMPLATE = r"""
{%- for tool in tools or [] %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
{%- if reasoning_effort is defined %}Effort: {{ reasoning_effort }}{{ '\n' }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {%- if m.tool_call_id %}{{ m.tool_call_id }}: {% endif %}
    {{- m.content or '' }}
    {%- for call in m.tool_calls or [] -%}
        <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
    {%- endfor %}<|im_end|>{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def model_metadata(**fields: Any) -> Any:
    tokenizer = scripted.byte_tokenizer(added=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return scripted.model_metadata(tokenizer, TEMPLATE, **fields)


def call(name: str, **arguments: object) -> str:
    """A call as the model writes it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def tools(protocol: str, *names: str) -> list[dict[str, Any]]:
    functions = [{"name": name, "description": f"Looks up the {name}"} for name in names]
    if protocol == "messages":
        return [function | {"input_schema": SCHEMA} for function in functions]
    if protocol == "responses":
        return [{"type": "function", **function, "parameters": SCHEMA} for function in functions]
    return [{"type": "function", "function": function | {"parameters": SCHEMA}} for function in functions]


def body(protocol: str, messages: Any = HELLO, limit: int = 500, **fields: Any) -> dict[str, Any]:
    """A request that leaves the model free to reason."""
    if protocol == "responses":
        return {"model": MODEL, "input": messages, "max_output_tokens": limit} | fields
    thinking = {"thinking": {"type": "adaptive"}} if protocol == "messages" else {}
    return {"model": MODEL, "messages": messages, "max_tokens": limit} | thinking | fields


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    # "stop", "length" or "tool_calls".
    finish: str = "stop"
    notice: str | None = None
    # Tokens of the prompt, cached, of the output, and of reasoning.
    usage: tuple[int, ...] = field(default=(), compare=False)
    call_ids: list[str] = field(default_factory=list, compare=False)
    # The reply as the client gave it, and what to add to the conversation for the next turn.
    raw: Any = field(default=None, compare=False)
    turn: list[Any] = field(default_factory=list, compare=False)


class Clients(contextlib.ExitStack):
    def __init__(self, url: str, key: str = "unused") -> None:
        super().__init__()
        usual: Any = {"api_key": key, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.openai = self.enter_context(openai.OpenAI(base_url=f"{url}/v1", **usual))
        self.anthropic = self.enter_context(anthropic.Anthropic(base_url=url, **usual))

    def ask(self, protocol: str, stream: bool = False, **fields: Any) -> Answer:
        """`fields` are those of `body`. All go out as they are, whether or not the client knows them."""
        return getattr(self, f"_{protocol}")(stream, body(protocol, **fields))

    def _chat(self, stream: bool, sent: dict[str, Any]) -> Answer:
        usual: Any = {"model": MODEL, "messages": [], "extra_body": sent}
        reply: Any
        if stream:
            with self.openai.chat.completions.stream(**usual, stream_options={"include_usage": True}) as events:
                notices = [notice(c) for event in events if event.type == "chunk" for c in event.chunk.choices]
                reply = events.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**usual)
            notices = [notice(reply.choices[0])]
        (choice,), usage = reply.choices, reply.usage
        calls = choice.message.tool_calls or []
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        cached, reasoned = usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens
        return Answer(
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason,
            notices[-1],
            (usage.prompt_tokens, cached, usage.completion_tokens, reasoned),
            [call.id for call in calls],
            reply,
            [choice.message.to_dict()],
        )

    def _responses(self, stream: bool, sent: dict[str, Any]) -> Answer:
        usual: Any = {"model": MODEL, "input": "", "extra_body": sent}
        reply: Any
        if stream:
            with self.openai.responses.stream(**usual) as events:
                reply = check_response_events(list(events))
        else:
            reply = self.openai.responses.create(**usual)
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        cut = reply.status == "incomplete" and reply.incomplete_details.reason == "max_output_tokens"
        assert cut or reply.status == "completed"
        cached, reasoned = usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens
        return Answer(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            "length" if cut else "tool_calls" if calls else "stop",
            notice(reply),
            (usage.input_tokens, cached, usage.output_tokens, reasoned),
            [call.call_id for call in calls],
            reply,
            [item.to_dict() for item in reply.output],
        )

    def _messages(self, stream: bool, sent: dict[str, Any]) -> Answer:
        usual: Any = {"model": MODEL, "messages": [], "max_tokens": 1, "extra_body": sent}
        reply: Any
        if stream:
            with self.anthropic.messages.stream(**usual) as events:
                (ending,) = [event.delta for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            ending = reply = self.anthropic.messages.create(**usual)
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        assert all(block.signature for block in reply.content if block.type == "thinking")
        finishes = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
        cached, reasoned = usage.cache_read_input_tokens, usage.output_tokens_details.thinking_tokens
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            finishes[reply.stop_reason],
            notice(ending),
            (usage.input_tokens + cached, cached, usage.output_tokens, reasoned),
            [call.id for call in calls],
            reply,
            [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}],
        )


def notice(holder: object) -> str | None:
    return getattr(holder, "notice", None)


def check_response_events(events: list[Any]) -> Any:
    """Checks that the deltas of a response add up to its items, and returns the response."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        added, *between, done = [event for event in events if getattr(event, "output_index", None) == index]
        assert (added.type, done.type) == ("response.output_item.added", "response.output_item.done")
        assert {added.item.id, done.item.id, *(event.item_id for event in between)} == {item.id}
        streamed = "".join(event.delta for event in between if event.type.endswith(".delta"))
        for final in done.item, item:
            if item.type in ("message", "reasoning"):
                assert streamed == final.content[0].text
            elif item.type != "tool_search_call":
                assert streamed == (final.arguments if item.type == "function_call" else final.input)
    return response


def results(protocol: str, answer: Answer, *outputs: Any) -> list[Any]:
    """The answer's turn, and the results of its calls."""
    pairs = list(zip(answer.call_ids, outputs, strict=True))
    if protocol == "chat":
        return answer.turn + [{"role": "tool", "tool_call_id": id, "content": output} for id, output in pairs]
    if protocol == "responses":
        return answer.turn + [{"type": "function_call_output", "call_id": id, "output": output} for id, output in pairs]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": output} for id, output in pairs]
    return [*answer.turn, {"role": "user", "content": blocks}]


@contextlib.contextmanager
def serve(*flags: object, model: Any = None, **options: Any) -> Iterator[tuple[scripted.Cluster, Clients]]:
    with scripted.cluster(model or model_metadata(), gateway=flags, **options) as cluster:
        server = cluster.server
        with Clients(server.url, server.api_key or "unused") as clients:
            yield cluster, clients
