"""Requests that start from cached pages and snapshots, against transformers run on the whole text."""

import random
from statistics import mean

import pytest
import torch

import checkpoints
from device import ALLOWANCE, FLAGS
from harness import serve

PAGE = 64


def complete(server, prompt, count):
    """The reply's tokens, their log-probabilities, and how much of the prompt was cached."""
    body = {"prompt": prompt, "max_tokens": count, "seed": 1, "logprobs": 0, "ignore_eos": True}
    reply = server.post("/v1/completions", body | {"return_token_ids": True})
    assert reply.status == 200, reply.text
    (choice,), usage = reply.json()["choices"], reply.json()["usage"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("qwen3.6-moe-fp8", 512),
        ("qwen3.5-text-only", 50),
        ("gpt-oss-mxfp4", 512),
        ("flash-next-fp8", 50),
        ("deepseek-v3.2", 50),
    ],
)
def test_a_conversation_pays_only_for_what_is_new_and_matches_a_cold_run(tmp_path, name, cut):
    torch.set_num_threads(1)
    references = checkpoints.build(name, tmp_path)
    seeded = random.Random(2)
    first, second, edit = (seeded.choices(range(checkpoints.VOCABULARY), k=length) for length in (140, 30, 20))
    runs = []

    def cached(prompt, count):
        ids, logprobs, found = complete(server, prompt, count)
        runs.append((prompt + ids, logprobs))
        return found

    with serve(*FLAGS, "--num-tokens", 4096, "--max-prefill-length", cut, model=tmp_path, expect="ok") as server:
        assert cached(first, 70) == 0
        assert cached(runs[0][0] + second, 16) == 3 * PAGE, "a turn was appended to the reply"
        assert cached(first + edit, 16) == 2 * PAGE, "the reply was replaced"
        assert cached(first, 16) == 2 * PAGE, "the prompt was repeated"
        assert cached(edit + first, 16) == 0, "the start was changed"
        use = server.wait_for_health(lambda health: not health["workers"][0]["cache"]["running_pages"], "the end")
        assert use["workers"][0]["cache"]["cached_tokens"] == 7 * PAGE

    errors, noise = [], []
    for ids, logprobs in runs[1:4]:
        taken = (range(len(ids) - 1), ids[1:])
        exact, rounded = (checkpoints.logprobs(references[t], ids[:-1])[taken] for t in (torch.float32, torch.bfloat16))
        errors += (exact[-len(logprobs) :] - torch.tensor(logprobs)).abs().tolist()
        noise += (exact - rounded).abs().tolist()
    print(f"mean error {mean(errors):.6f}; allowed {ALLOWANCE * mean(noise):.6f}")
    assert mean(errors) <= ALLOWANCE * mean(noise)


def test_reuse_can_be_turned_off(tmp_path):
    checkpoints.build("qwen3-tied", tmp_path)
    with serve(*FLAGS, "--no-prefix-cache", "--max-model-len", 150, model=tmp_path) as server:
        assert [complete(server, [5] * 140, 1)[2] for _ in range(2)] == [0, 0]
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 150
