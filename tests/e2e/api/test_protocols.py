"""What chat completions, Responses and Anthropic's messages all do alike, through the official clients."""

import pytest

import protocols
import scripted
from protocols import HELLO, PROTOCOLS, SCHEMA, Answer, call

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
DEFAULTS = {"min_p": 0.125, "repetition_penalty": 1.25, "presence_penalty": 1.5, "frequency_penalty": -0.5}


@pytest.fixture(scope="module")
def served():
    with protocols.serve(model=protocols.model_metadata(defaults=DEFAULTS), context=2000) as served:
        yield served


@pytest.fixture
def worker(served):
    served[0].worker.say("Hello")
    return served[0].worker


@pytest.fixture
def clients(served):
    return served[1]


@each_protocol
@both_ways
def test_reasoning_is_split_off_and_counted(clients, worker, protocol, stream):
    reasoning, text = '想一想 "a"\nb', "你好 👩‍👧\n\ndata: [DONE]"
    worker.say(f"<think>{reasoning}</think>{text}", cached_tokens=7)
    answer = clients.ask(protocol, stream)
    assert answer == Answer(reasoning, text)
    reasoned = len(reasoning.encode()) + 2
    assert answer.usage == (len(worker.last.prompt), 7, reasoned + len(text.encode()) + 1, reasoned)
    assert worker.last_prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@each_protocol
@both_ways
def test_parallel_calls_and_their_reasoning_come_back_as_they_were_generated(clients, worker, protocol, stream):
    tools = protocols.tools(protocol, "weather", "time")
    generated = "<think>Two things.</think>One moment." + call("weather", city="北京") + call("time", city='"Oslo"\n')
    worker.say(generated)
    answer = clients.ask(protocol, stream, tools=tools)
    calls = [("weather", {"city": "北京"}), ("time", {"city": '"Oslo"\n'})]
    assert answer == Answer("Two things.", "One moment.", calls, "tool_calls")
    (first, second), asked = answer.call_ids, worker.last_prompt
    assert first != second and "Looks up the weather" in asked

    worker.say("Rain at noon.")
    history = HELLO + protocols.results(protocol, answer, "rain", "noon")
    assert clients.ask(protocol, stream, tools=tools, messages=history) == Answer(text="Rain at noon.")
    results = f"<|im_start|>tool\n{first}: rain<|im_end|>\n<|im_start|>tool\n{second}: noon<|im_end|>\n"
    assert worker.last_prompt == f"{asked}{generated}<|im_end|>\n{results}<|im_start|>assistant\n"


@each_protocol
@both_ways
def test_a_call_cut_by_the_limit_is_text(clients, worker, protocol, stream):
    worker.say(call("time", city="Oslo"))
    answer = clients.ask(protocol, stream, tools=protocols.tools(protocol, "time"), limit=9)
    assert answer == Answer(text='<tool_call>{"name":', finish="length")


def forms(protocol):
    """Fields that mean the same in each protocol."""
    tools = {"tools": protocols.tools(protocol, "weather", "time")}
    schema = {"type": "json_schema", "name": "place", "schema": SCHEMA}
    choices, others = {
        "chat": (
            ["required", {"type": "function", "function": {"name": "time"}}, "none"],
            [
                tools | {"tool_choice": "required", "parallel_tool_calls": False},
                {"response_format": {"type": "json_schema", "json_schema": schema}},
                {"reasoning_effort": "low"},
                {"thinking_budget": 10},
            ],
        ),
        "responses": (
            ["required", {"type": "function", "name": "time"}, "none"],
            [
                tools | {"tool_choice": "required", "parallel_tool_calls": False},
                {"text": {"format": schema}},
                {"reasoning": {"effort": "low"}},
                {"thinking_budget": 10},
            ],
        ),
        "messages": (
            [{"type": "any"}, {"type": "tool", "name": "time"}, {"type": "none"}],
            [
                tools | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
                {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
                {"output_config": {"effort": "low"}},
                {"thinking": {"type": "enabled", "budget_tokens": 10}},
            ],
        ),
    }[protocol]
    return [tools | {"tool_choice": choice} for choice in choices] + others


def test_constraints_reach_the_worker_alike(clients, worker):
    def work(protocol, fields):
        clients.ask(protocol, **fields)
        return worker.last_prompt, worker.last.grammar, worker.last.thinking.tokens

    chat, *others = [[work(protocol, fields) for fields in forms(protocol)] for protocol in PROTOCOLS]
    assert others == [chat, chat]
    required, named, _, single, formatted, _, _ = [grammar for _, grammar, _ in chat]
    assert len({required, named, single, formatted, ""}) == 5
    assert "weather" in required and "weather" not in named and "city" in formatted
    assert chat[-2][0].startswith("Effort: low") and chat[-1][2] == 10


@each_protocol
def test_sampling_follows_the_request_and_else_the_model(clients, worker, protocol):
    def sent():
        sampling, penalties = worker.last.sampling, worker.last.penalties
        return [sampling.min_p, penalties.repetition, penalties.presence, penalties.frequency], dict(penalties.bias)

    clients.ask(protocol)
    assert sent() == (list(DEFAULTS.values()), {})
    given = dict(zip(DEFAULTS, [0.5, 2, -1, 0.25], strict=True))
    clients.ask(protocol, **given, logit_bias={"97": -100, "3": 0.5})
    assert sent() == (list(given.values()), {97: -100, 3: 0.5})
    clients.ask(protocol, **dict(zip(DEFAULTS, [0, 1, 0, 0], strict=True)))
    assert worker.last.sampling.min_p == 0 and not worker.last.HasField("penalties")


@each_protocol
@both_ways
def test_stop_strings_end_the_text_but_not_the_reasoning(clients, worker, protocol, stream):
    worker.say("<think>The END?</think>Yes. ENDless")
    answer = clients.ask(protocol, stream, **{"stop_sequences" if protocol == "messages" else "stop": ["x", " END"]})
    assert answer == Answer("The END?", "Yes.")
    if protocol == "messages":
        assert (answer.raw.stop_reason, answer.raw.stop_sequence) == ("stop_sequence", " END")


@each_protocol
@both_ways
@pytest.mark.parametrize(
    ("generated", "fields", "reasoning", "finish", "why"),
    [
        ("<think>你好世界", {"limit": 7}, "你好", "length", "limit of 7 tokens was reached while the model was still"),
        ("<think>Hm</think>Yes", {"limit": 4}, "Hm", "length", "just after the model's reasoning"),
        ("<think>Hm", {}, "Hm", "stop", "nothing but reasoning"),
        ("<|im_start|>" * 5, {"limit": 5}, "", "length", "special tokens"),
        ("", {}, "", "stop", "without writing any text"),
        ("Hello", {"stop": "He"}, "", "stop", "stop string"),
    ],
    ids=["in-reasoning", "after-reasoning", "only-reasoning", "specials", "nothing", "stop-string"],
)
def test_an_empty_reply_says_why(served, clients, worker, protocol, stream, generated, fields, reasoning, finish, why):
    worker.say(generated)
    logged = len(served[0].server.log())
    answer = clients.ask(protocol, stream, **fields)
    assert answer == Answer(reasoning, "", [], finish, answer.notice) and why in answer.notice
    log = served[0].server.log()[logged:]
    assert answer.notice in log and "你好" not in log


def test_a_full_context_is_not_blamed_on_the_limit(clients, worker):
    worker.say("<think>" + "a" * 200, tokens_per_report=50)
    answer = clients.ask("chat", messages=[{"role": "user", "content": "a" * 1900}])
    assert "context of 2000 tokens filled up" in answer.notice and answer.usage[2] == answer.usage[3]


@both_ways
def test_each_of_several_choices_has_its_own_seed_and_parser(clients, worker, stream):
    texts = {5: "<think>Hm</think>" + call("time", city="Oslo"), 6: "Six" * 40, 7: call("time", city="Rome")}
    worker.script = lambda request: scripted.Script(texts[request.sampling.seed], cached_tokens=3)
    fields = protocols.body("chat", limit=100, n=3, seed=5, tools=protocols.tools("chat", "time"))
    usual = {"model": protocols.MODEL, "messages": [], "extra_body": fields}
    if stream:
        with clients.openai.chat.completions.stream(**usual, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = clients.openai.chat.completions.create(**usual)
    first, second, third = reply.choices
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert [choice.finish_reason for choice in reply.choices] == ["tool_calls", "length", "tool_calls"]
    assert (first.message.reasoning_content, second.message.content) == ("Hm", texts[6][:100])
    assert "Oslo" in first.message.tool_calls[0].function.arguments and not second.message.tool_calls
    assert "Rome" in third.message.tool_calls[0].function.arguments
    generated = len(worker.encode(texts[5] + texts[7])) + 2 + 100
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(worker.last.prompt), generated)
    assert reply.usage.prompt_tokens_details.cached_tokens == 3


def test_plain_completions_have_several_choices_too(served, worker):
    worker.script = lambda request: scripted.Script(f"<think>{request.sampling.seed}")
    reply = served[0].server.post("/v1/completions", {"prompt": "a", "n": 2, "seed": 1, "echo": True}).json()
    assert [choice["text"] for choice in reply["choices"]] == ["a<think>1", "a<think>2"]


@both_ways
def test_a_response_scores_the_tokens_of_its_text(clients, worker, stream):
    worker.say("<think>Hm</think>é!")
    reply = clients.ask("responses", stream, top_logprobs=2, include=["message.output_text.logprobs"]).raw
    entries = reply.output[-1].content[0].logprobs
    assert [bytes(entry.bytes) for entry in entries] == [b"\xc3", b"\xa9", b"!"]
    assert [(other.token, other.logprob) for other in entries[-1].top_logprobs] == [("!", -0.5), ("a", -2)]


def test_anthropic_reasons_only_when_asked_and_continues_a_prefill(clients, worker):
    usual = {"model": protocols.MODEL, "max_tokens": 20}
    assert clients.anthropic.messages.create(**usual, messages=HELLO).content[0].text == "Hello"
    assert worker.last_prompt.endswith("assistant\n<think></think>")
    clients.anthropic.messages.create(**usual, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])
    assert worker.last_prompt.endswith("assistant\nWell,")


def test_counts_and_token_ids_are_those_of_the_real_prompt(served, clients, worker):
    server, messages = served[0].server, [{"role": "user", "content": "你好 🦀"}]
    bodies = {p: protocols.body(p, messages, tools=protocols.tools(p, "time")) for p in PROTOCOLS}
    del bodies["messages"]["max_tokens"], bodies["responses"]["max_output_tokens"]
    assert server.post("/v1/chat/completions", bodies["chat"]).status == 200
    ids = list(worker.last.prompt)
    assert clients.anthropic.messages.count_tokens(**bodies["messages"]).input_tokens == len(ids)
    assert clients.openai.responses.input_tokens.count(**bodies["responses"]).input_tokens == len(ids)
    tokenized = server.post("/tokenize", bodies["chat"]).json()
    assert tokenized == {"count": len(ids), "max_model_len": 2000, "tokens": ids, "token_strs": None}
    assert server.post("/detokenize", {"tokens": ids}).json() == {"prompt": worker.last_prompt}

    tokenized = server.post("/tokenize", {"prompt": "é<think>", "return_token_strs": True}).json()
    assert tokenized["tokens"] == worker.encode("é<think>")
    assert tokenized["token_strs"] == [r"bytes:\xc3", r"bytes:\xa9", "<think>"]
    long = [{"role": "user", "content": "a" * 50_000}]
    assert clients.anthropic.messages.count_tokens(model=protocols.MODEL, messages=long).input_tokens > 50_000


def test_each_client_reads_the_models_in_its_own_shape(clients):
    (model,) = clients.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == (protocols.MODEL, 2000)
    assert clients.anthropic.models.retrieve(model.id) == model
    assert [model.id for model in clients.openai.models.list()] == [protocols.MODEL]
