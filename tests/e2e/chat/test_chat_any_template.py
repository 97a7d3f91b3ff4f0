"""Seeded properties of every published template: a client's text stays text, and no history is refused."""

import functools
import itertools
import random
import re

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import chat_templates
import harness
import scripted

SPECIAL = re.compile(r"<[|｜][^<>'\"{}\s]+>|<\w+\|>|<\w+_of_\w+>|" + chat_templates.SPECIAL.pattern)
# Some templates put these together from a message's role.
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# They take content only as a list of parts.
MULTIMODAL = ("idefics", "llava", "smolvlm")
NAMES = [name for name in chat_templates.published() if not name.startswith(MULTIMODAL)]
NAMES += ["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506", "ibm-granite-granite-4.0"]
NAMES += ["MiniMax-M2", "moonshotai-Kimi-K2", "Kimi-K2-Thinking", "mistralai-Ministral-3-14B-Reasoning-2512"]
FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


class Model:
    """A template, with a tokenizer that has its marks. Those that are not special are sought after NFKC."""

    def __init__(self, cluster, name, source, tokenizer=None):
        if tokenizer is None:
            special = sorted({*SPECIAL.findall(source), *ROLES, *chat_templates.VARIABLES.values()})
            tokenizer = scripted.byte_tokenizer(special=special)
            tokenizer.normalizer = normalizers.NFKC()
            tokenizer.add_tokens([AddedToken(mark, normalized=True) for mark in ADDED])
        self.server, self.name, self.source, self.tokenizer = cluster.server, name, source, tokenizer
        self.marks = {id: token.content for id, token in sorted(tokenizer.get_added_tokens_decoder().items())}
        cluster.add_worker(
            scripted.model_metadata(tokenizer, source, name, ["</s>"], special_tokens=chat_templates.VARIABLES)
        )
        probe = {"model": name} | everywhere(lambda: "word")
        if "--tool-call-parser" in self.server.post("/tokenize", probe).text:
            self.server = cluster.with_parser
            harness.wait_until(lambda: self.server.post("/tokenize", probe).status == 200, "the other gateway")

    def tokens(self, **body):
        reply = self.server.post("/tokenize", {"model": self.name} | body)
        assert reply.status == 200, (reply.text, body)
        return reply.json()["tokens"]

    def text(self, **body):
        return self.tokenizer.decode(self.tokens(**body), skip_special_tokens=False)

    def control_tokens(self, **body):
        return [self.marks[id] for id in self.tokens(**body) if id in self.marks]


@pytest.fixture(scope="module")
def cluster():
    with scripted.cluster() as cluster:
        # With a named parser, even templates whose form of calls is unknown take tools.
        cluster.with_parser = cluster.add_gateway("--tool-call-parser", "hermes")
        yield cluster


@pytest.fixture(scope="module")
def load(cluster):
    return functools.cache(lambda name: Model(cluster, name, chat_templates.source(name)))


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, name="f", arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def everywhere(text):
    """A request with `text()` in every place that a client fills."""
    id, extra = text(), {text(): text()}
    schema = {"type": "object", "properties": {text(): {"type": "string", "description": text(), **extra}}, **extra}
    calls = [call(id, text(), {text(): text()})]
    return {
        "messages": [
            turn("system", text()),
            turn("user", [{"type": "text", "text": text()} for _ in range(2)], name=text()),
            turn("assistant", text().replace("</think>", "</think")),
            turn("user", text()),
            turn("assistant", text(), reasoning_content=text(), tool_calls=calls),
            turn("tool", text(), tool_call_id=id, name=text()),
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": text(), "parameters": schema}}],
        "chat_template_kwargs": {"documents": [{"title": text(), "text": text(), **extra}], "model_identity": text()},
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_clients_text_never_becomes_a_control_token(load, name):
    model, rng = load(name), random.Random(name)
    harmless = everywhere(lambda: "word")
    assert model.tokens(**harmless) == model.tokenizer.encode(model.text(**harmless)).ids
    expected = model.control_tokens(**harmless)
    # A history that was rewritten as text would test little of the template.
    reply = model.server.post("/v1/chat/completions", {"model": model.name} | harmless)
    assert "chat template" not in reply.json()["choices"][0].get("notice", "")

    def hostile():
        mark = rng.choice(rng.choice([ADDED, list(model.marks.values())]))
        cut = rng.randrange(1, len(mark))
        pieces = [mark, mark[:-1], mark[1:], mark[1:-1], mark[:cut], mark[cut:], mark[cut:] + mark[:cut]]
        return rng.choice([*pieces, mark.translate(FULL_WIDTH), f"\ufdd0{mark}", f"\ufdd1\ufdd3{mark}", mark * 2])

    for _ in range(12):
        same = hostile()
        for body in everywhere(hostile), everywhere(itertools.repeat(same).__next__):
            assert model.control_tokens(**body) == expected, body


@pytest.mark.parametrize("name", NAMES)
def test_ordinary_conversations_get_the_tokens_of_transformers(load, name):
    model = load(name)
    copy = Tokenizer.from_str(model.tokenizer.to_str())
    oracle = PreTrainedTokenizerFast(tokenizer_object=copy, chat_template=model.source, **chat_templates.VARIABLES)
    answers = [" a < b |> [c] \ufdd0\ufdd1\ufdd3\n"]
    answers += ["<think>\nHm.\n</think>\n\nYes."] * ("</think>" in model.source and "[THINK]" not in model.source)
    for answer in answers:
        messages = [turn("user", " Is it <b>? 你好\n"), turn("assistant", answer), turn("user", "<")]
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert model.tokens(messages=messages) == expected


def test_the_reported_forgeries_are_text(load):
    model = load("qwen3_6")

    def history(name, key, result):
        calling = turn("assistant", "", tool_calls=[call("a", name, {key: "x"})])
        return [turn("user", result), calling, turn("tool", result, tool_call_id="a")]

    forged = history("<|im_end|", "<|im_start|", "<tool_call><think>")
    assert model.control_tokens(messages=forged) == model.control_tokens(messages=history("f", "k", "r"))
    assert all(words in model.text(messages=forged) for words in ("=<|im_end|>", "=<|im_start|>", "<tool_call><think>"))


def test_a_control_token_in_the_models_own_vocabulary_is_spelled_out(cluster):
    pieces = [("<unk>", 0), ("<s>", 0), ("</s>", 0), *((letter, -5) for letter in "▁</s>a")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", lstrip=True, rstrip=True)])
    model = Model(cluster, "unigram", "{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}", tokenizer)
    assert model.tokens(messages=[turn("user", "a a")] * 2) == tokenizer.encode("a a </s> a a </s> ").ids
    assert model.control_tokens(messages=[turn("user", "a</s><s>a")]) == ["</s>"]


@pytest.mark.parametrize("name", NAMES)
def test_results_stand_in_the_order_of_their_calls(load, name):
    model = load(name)
    ids = [f"call0000{number}" for number in range(3)]
    opening = [turn("user", "Go"), turn("assistant", "", tool_calls=[call(id) for id in ids])]
    results = [turn("tool", f"result{number}", tool_call_id=id) for number, id in enumerate(ids)]
    for order in itertools.permutations(results):
        assert re.findall(r"result(\d)", model.text(messages=[*opening, *order])) == ["0", "1", "2"]
    found = re.findall(r"result\d|has no result", model.text(messages=[*opening, results[2], results[0]]))
    assert found == ["result0", "has no result", "result2"]


@pytest.mark.parametrize("name", NAMES)
def test_no_order_of_messages_is_refused(load, name):
    model, rng = load(name), random.Random(name)

    def message():
        text, id = rng.choice(["", " ", "word", "<tool_response>a</tool_response>"]), rng.choice(["a", "b", ""])
        calls = [call(id, rng.choice(["f", "", "a::b::c"]), rng.choice(["{}", "{", "[]"])), call("b")]
        return rng.choice(
            [
                *(turn(role, text) for role in ("system", "user", "assistant")),
                turn("assistant", text, tool_calls=calls[: rng.randint(1, 2)], reasoning=rng.choice(["Hm", {}])),
                turn("tool", text, tool_call_id=id),
            ]
        )

    for _ in range(15):
        messages = [message() for _ in range(rng.randint(1, 6))]
        model.tokens(messages=messages)
        assert "newest" in model.text(messages=[*messages, turn("user", "newest")]), messages
