"""Prompts and replies hold the same tokens and text as in transformers."""

import random

import pytest
from transformers import AutoTokenizer

import harness

TEXTS = [
    "Hello,  world! It's 2048 .\n\n\tdef f(x): return x",
    "你好，世界。こんにちは 안녕 مرحبا e\u0301 👩‍👩‍👧🎉",
]
CONVERSATIONS = [
    [{"role": "user", "content": TEXTS[1]}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": TEXTS[0]},
        {"role": "assistant", "content": " Yes.\n"},
        {"role": "user", "content": '{{ 1 + 1 }} <b>"a"</b>'},
    ],
]


@pytest.fixture(scope="module", params=["smollm2", "granite"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def server(folder):
    with harness.serve(model=folder) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def complete(server, **body):
    return server.post("/v1/completions", {"temperature": 0, "max_tokens": 1} | body).json()["choices"][0]


@pytest.mark.parametrize("text", TEXTS)
def test_a_prompt_is_tokenized_alike(server, tokenizer, text):
    assert server.post("/tokenize", {"prompt": text}).json()["tokens"] == tokenizer.encode(text)
    from_text, from_ids = (complete(server, prompt=p, echo=True, logprobs=0) for p in (text, tokenizer.encode(text)))
    assert from_text["text"] == from_ids["text"] and from_text["text"].startswith(text)
    assert from_text["logprobs"] == from_ids["logprobs"]


@pytest.mark.parametrize("variables", [{}, {"controls": {"length": "short", "originality": "é"}}])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_a_chat_is_rendered_alike(server, tokenizer, messages, variables):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)
    assert server.post("/tokenize", {"messages": messages, "chat_template_kwargs": variables}).json()["tokens"] == ids
    assert server.post("/detokenize", {"tokens": ids}).json()["prompt"] == tokenizer.decode(ids)


def test_any_ids_are_detokenized_alike(server, tokenizer):
    rng = random.Random(1)
    # The first ids are special tokens and single bytes, which make broken characters.
    ids = [rng.randrange(rng.choice([300, len(tokenizer)])) for _ in range(2000)]
    assert complete(server, prompt=ids, echo=True, max_tokens=0)["text"] == tokenizer.decode(ids)


@pytest.mark.parametrize("length", [1, 2, 12])
def test_a_stream_is_detokenized_alike_wherever_it_is_cut(server, tokenizer, length):
    body = {"prompt": "🦀龘" * 6, "temperature": 0, "max_tokens": length, "return_token_ids": True}
    chunks = [event["choices"][0] for event in server.stream("/v1/completions", body)]
    expected = tokenizer.decode([i for chunk in chunks for i in chunk["token_ids"]], skip_special_tokens=True)
    assert not expected.isascii()
    assert "".join(chunk["text"] for chunk in chunks) == complete(server, **body)["text"] == expected
