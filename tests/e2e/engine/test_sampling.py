"""Penalties, biases and min-p, against transformers' own logits and processors."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, SequenceBiasLogitsProcessor

import checkpoints
from device import DEVICE, FLAGS
from harness import serve

PROMPT = list(range(2, 200, 3))
# How far a logit may be from transformers'. A GPU rounds activations to bfloat16.
SLACK = 0.002 if DEVICE == "cpu" else 0.1


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("sampling")
    model = checkpoints.build("qwen3-tied", folder)[torch.float32]
    with serve(*FLAGS, "--num-tokens", 4096, model=folder, expect="ok") as server:
        yield server, model


def complete(server, **settings):
    body = {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True, "logprobs": 1} | settings
    reply = server.post("/v1/completions", body)
    assert reply.status == 200, reply.text
    return reply.json()["choices"][0]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 2.0},
        {"frequency_penalty": 0.7, "presence_penalty": -0.5},
        {"logit_bias": {"7": 100, "8": 99.5}, "frequency_penalty": 0.3},
        {"logit_bias": {str(id): -100 for id in range(5, checkpoints.VOCABULARY)}, "repetition_penalty": 0.7},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_greedy_sampling_takes_the_best_penalized_logit_and_reports_the_models_own(tiny, settings):
    server, model = tiny
    choice = complete(server, max_tokens=40, temperature=0, **settings)
    ids = choice["token_ids"]
    assert ids != complete(server, max_tokens=40, temperature=0)["token_ids"]
    with torch.no_grad():
        rows = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    for sampled, (logits, logprob) in enumerate(zip(rows, choice["logprobs"]["token_logprobs"], strict=True)):
        context = torch.tensor([PROMPT + ids[:sampled]])
        scores = RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(context, logits[None])
        if bias := settings.get("logit_bias"):
            scores = SequenceBiasLogitsProcessor({(int(id),): float(by) for id, by in bias.items()})(context, scores)
        # The formula in OpenAI's API reference.
        for id, count in Counter(ids[:sampled]).items():
            scores[0, id] -= count * settings.get("frequency_penalty", 0) + settings.get("presence_penalty", 0)
        assert scores[0, ids[sampled]] >= scores.max() - SLACK
        assert logprob == pytest.approx(logits.log_softmax(-1)[ids[sampled]].item(), abs=SLACK)


def test_min_p_keeps_what_transformers_keeps(tiny):
    server, model = tiny
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT])).logits[:, -1] / 1.5
    # In the middle of the widest gap after the second likeliest, where rounding cannot move the cut.
    top = logits[0].topk(7).values
    cut = 1 + (top[1:-1] - top[2:]).argmax()
    min_p = (top[cut : cut + 2].mean() - top[0]).exp().item()
    with ThreadPoolExecutor(8) as pool:
        samples = pool.map(
            lambda seed: complete(server, max_tokens=1, temperature=1.5, min_p=min_p, seed=seed), range(64)
        )
        sampled = {choice["token_ids"][0] for choice in samples}
    assert sampled == set(MinPLogitsWarper(min_p)(None, logits)[0].isfinite().nonzero().flatten().tolist())
