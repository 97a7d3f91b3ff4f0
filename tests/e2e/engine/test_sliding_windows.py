"""Sliding-window layers that keep only their window, against transformers run on the whole text."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest
import torch

import checkpoints
from completions import distances
from device import ALLOWANCE, DEVICE, FLAGS
from harness import run, serve

PAGE = 64
LONG = {"max_position_embeddings": 65536}
CASES = {
    # Its first layer slides and its second does not, so each of two stages has only one cache group.
    # Every token takes both experts, so that no near tie in a router hides among the errors.
    "gpt-oss": checkpoints.settings(
        "gpt_oss", checkpoints.ALIGNED, checkpoints.GPT_OSS, LONG, num_local_experts=2, head_dim=64,
        intermediate_size=64, sliding_window=128,
    ),
    "mistral": checkpoints.settings("mistral", checkpoints.ALIGNED, LONG, intermediate_size=64, sliding_window=70),
}  # fmt: skip
# Of 48 pages, the sliding windows get 38. Chunks end in mid-page.
SIZES = ("--num-tokens", 3072, "--max-running-requests", 3, "--max-prefill-length", 100)
DRAFTS = ("--speculation", "lookup", "--draft-tokens", 3)
SETUPS = {
    "one worker": FLAGS,
    "two stages": ("--device", f"{DEVICE},{DEVICE}", *FLAGS[2:], "--pipeline-parallel-size", 2),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a case's folder and reference models."""
    torch.set_num_threads(1)

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, checkpoints.build(checkpoints.Case(CASES[name]), folder)

    return build


def complete(server, prompt, count, **settings):
    """The whole text, the reply's log-probabilities, and how much of the prompt was cached."""
    body = {"prompt": prompt, "max_tokens": count, "seed": 1, "logprobs": 0, "ignore_eos": True}
    reply = server.post("/v1/completions", body | {"return_token_ids": True} | settings)
    assert reply.status == 200, reply.text
    (choice,), details = reply.json()["choices"], reply.json()["usage"]["prompt_tokens_details"]
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"], details["cached_tokens"]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", CASES)
def test_windows_match_transformers_through_preemption_drafts_and_prefix_reuse(built, name, setup):
    folder, references = built(name)
    seeded = random.Random(3)

    def text(length):
        return seeded.choices(range(checkpoints.VOCABULARY), k=length)

    with serve(*SETUPS[setup], *SIZES, *DRAFTS, "--log-level", "debug", model=folder, expect="ok") as server:
        # The three prompts fit together, but not with their replies. Biased tokens make a text that lookups predict.
        repeats = {"logit_bias": dict.fromkeys(["5", "6"], 12)}
        with ThreadPoolExecutor(3) as pool:
            runs = list(pool.map(lambda it: complete(server, it, 300, **repeats), [text(890) for _ in range(3)]))
        assert "a request is preempted" in server.log()

        first = text(600)
        runs.append(turn := complete(server, first, 70))
        # It takes every page of the windows' pool that no reuse point protects, and no full-attention page in use.
        runs.append(complete(server, text(2300), 8))
        runs.append(appended := complete(server, turn[0] + text(30), 16))
        runs.append(replaced := complete(server, first + text(20), 16))
        assert [turn[2], appended[2], replaced[2]] == [0, 10 * PAGE, 9 * PAGE]
        # No window was kept where these part from the first prompt, until one has parted there.
        runs += [complete(server, first[:330] + text(99), 16) for _ in range(2)]
        assert [cached for *_, cached in runs[-2:]] == [0, 5 * PAGE]

        health = server.wait_for_health(lambda health: not health["workers"][0]["cache"]["running_pages"], "the end")
        drafts = health["workers"][0]["work"]["lookup_drafts"]
        assert 0 < drafts["accepted"] < drafts["drafted"]
        assert health["workers"][0]["capacity"]["pages"] == 48

    for index, (ids, logprobs, _) in enumerate(runs):
        taken = (range(len(ids) - 1), ids[1:])
        exact, rounded = (checkpoints.logprobs(references[t], ids[:-1])[taken] for t in (torch.float32, torch.bfloat16))
        error = mean(distances(logprobs, exact[-len(logprobs) :]))
        allowed = ALLOWANCE * mean(distances(rounded.tolist(), exact))
        print(f"request {index}: mean error {error:.6f}; allowed {allowed:.6f}")
        assert error <= allowed, index


@pytest.mark.parametrize("vram", ["0", "24GiB"])
@pytest.mark.parametrize(("name", "full_layers"), [("gpt-oss", 1), ("mistral", 0)])
def test_only_full_attention_layers_grow_with_the_context(built, name, full_layers, vram):
    def kv_bytes(tokens):
        flags = ("--vram", vram, "--num-tokens", tokens, "--max-running-requests", 4, "--max-prefill-length", 512)
        plan = json.loads(run("inspect", built(name)[0], "--json", *flags).stdout)["plan"]
        assert plan["max_model_len"] == tokens
        return sum(line["bytes"] for line in plan["memory_plan"] if line["name"] == "KV cache")

    # Keys and values of two heads of 64, in 16 bits. The CPU adds a scale to each.
    layer = 32768 * 2 * 2 * (64 * 2 + (4 if vram == "0" else 0))
    assert kv_bytes(65536) - kv_bytes(32768) == full_layers * layer
    assert kv_bytes(32768) < (full_layers + 0.2) * layer
