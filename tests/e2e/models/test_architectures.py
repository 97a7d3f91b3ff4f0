"""Every architecture and way of storing it, served by real processes, against transformers in float32."""

import functools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest
import torch

import checkpoints
from completions import NEW_TOKENS, distances, echo, generate
from device import ALLOWANCE, FLAGS, MAX_ERROR
from harness import serve

# With pages of 64 tokens, the third prompt crosses a page while decoding, and the last crosses two in prefill.
# The last is also longer than every case's sliding window.
PROMPT_LENGTHS = (1, 23, 59, 135)
# A cut of 7 falls inside convolution windows and pages. 512 takes all prompts whole, as the matrix kernels like them.
WHOLE = (
    "glm-air", "granite", "gpt-oss-mxfp4", "mistral", "qwen3-fp8-edges-yarn", "qwen3-moe-fp8", "qwen3.5-moe-fused",
    "qwen3.6-moe-fp8", "qwen3.6-moe-nvfp4", "flash-next-fp8", "gemma4-moe", "nemotron-nvfp4",
    "glm-5-fp8",
)  # fmt: skip
RUNS = [(name, 7) for name in checkpoints.CASES] + [(name, 512) for name in WHOLE]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a case's folder and reference models."""
    torch.set_num_threads(1)

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("模型 with spaces")
        return folder, checkpoints.build(name, folder)

    return build


@pytest.mark.parametrize(("name", "cut"), RUNS)
def test_matches_transformers(built, name, cut):
    folder, references = built(name)
    seeded = random.Random(1)
    prompts = [seeded.choices(range(checkpoints.VOCABULARY), k=length) for length in PROMPT_LENGTHS]
    flags = ("--served-model-name", "tiny", "--num-tokens", 4096, "--max-prefill-length", cut)
    # "ok" rules out that a kernel failed its check at start and left the work to a fallback.
    with serve(*flags, *FLAGS, model=folder, expect="ok") as server, ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: generate(server, prompt), prompts))
        # One more runs alone, on pages and recurrent state that the others have left dirty.
        replies.append(generate(server, prompts[2][::-1]))
        echoes = list(pool.map(lambda reply: echo(server, reply[0]), replies))

    noise, errors = [], {"prefill": [], "decode": [], "greedy choice": []}
    for (ids, decoded), echoed in zip(replies, echoes, strict=True):
        exact, rounded = (checkpoints.logprobs(references[t], ids[:-1]) for t in (torch.float32, torch.bfloat16))
        taken = (range(len(ids) - 1), ids[1:])
        noise += distances(rounded[taken].tolist(), exact[taken])
        errors["prefill"] += distances(echoed, exact[taken])
        errors["decode"] += distances(decoded, exact[taken][-NEW_TOKENS:])
        errors["greedy choice"] += distances(exact[taken][-NEW_TOKENS:].tolist(), exact[-NEW_TOKENS:].amax(-1))
    means, allowed = {phase: mean(values) for phase, values in errors.items()}, min(ALLOWANCE * mean(noise), MAX_ERROR)
    report = (
        f"mean errors: {', '.join(f'{phase} {error:.6f}' for phase, error in means.items())}; allowed {allowed:.6f}"
    )
    print(report)
    assert all(error <= allowed for error in means.values()), report


def test_gemma_starts_a_plain_prompt_with_the_bos_that_its_tokenizer_leaves_out(built, tmp_path):
    folder = shutil.copytree(built("gemma4-unified")[0], tmp_path / "model")
    added = {"2": {"content": "t2", "special": True}}
    config = {"bos_token": "t2", "added_tokens_decoder": added, "chat_template": "{{ bos_token }} t7"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with serve("--num-tokens", 512, *FLAGS, model=folder, expect="ok") as server:
        assert server.post("/tokenize", {"prompt": "t5 t6"}).json()["tokens"] == [2, 5, 6]
        chat = {"messages": [{"role": "user", "content": "t5"}]}
        assert server.post("/tokenize", chat).json()["tokens"] == [2, 7]


def test_sparse_attention_matches_transformers_past_the_real_budget(tmp_path):
    """Up to 2,051 tokens every group is kept. What follows is judged alone, and dense attention must fail it."""
    torch.set_num_threads(1)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
    indexer = {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048}
    config = checkpoints.settings("qwen4_exp_text", checkpoints.ALIGNED_FLASH, sizes, layers, indexer)
    references = checkpoints.build(checkpoints.Case(config), tmp_path)
    prompt = random.Random(1).choices(range(checkpoints.VOCABULARY), k=2600)
    flags = ("--served-model-name", "tiny", "--num-tokens", 4096, "--max-prefill-length", 1000)
    with serve(*flags, *FLAGS, model=tmp_path, expect="ok") as server:
        ids, decoded = generate(server, prompt)
        echoed = echo(server, ids)

    def beyond(model):
        return checkpoints.logprobs(model, ids[:-1])[range(len(ids) - 1), ids[1:]][2051:]

    exact, rounded = beyond(references[torch.float32]), beyond(references[torch.bfloat16])
    references[torch.float32].model.layers[1].self_attn.indexer.token_budget = 4096
    dense = mean(distances(beyond(references[torch.float32]).tolist(), exact))
    errors = [mean(distances(echoed[2051:], exact)), mean(distances(decoded, exact[-NEW_TOKENS:]))]
    allowed = ALLOWANCE * mean(distances(rounded.tolist(), exact))
    print(f"mean errors in prefill and decode: {errors}; allowed {allowed:.6f}; dense attention {dense:.6f}")
    assert max(errors) <= allowed and errors[0] < dense / 2


def with_token_indexer():
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096, "rope_scaling": None}
    indexer = {"index_n_heads": 8, "index_head_dim": 32, "index_topk": 2048, "indexer_types": ["full", "shared"]}
    return checkpoints.settings("glm_moe_dsa", checkpoints.AWKWARD_MLA, sizes, indexer), "index_topk"


def with_block_selection():
    sizes = {"num_attention_heads": 2, "max_position_embeddings": 4096}
    config = checkpoints.minimax_m3(checkpoints.AWKWARD_M3, sizes, checkpoints.block_selection(32, 128, 16))
    return config, "topk_blocks"


@pytest.mark.parametrize("family", [with_token_indexer, with_block_selection])
def test_an_indexer_matches_transformers_past_the_real_budget(tmp_path, family):
    """What follows the first 2,048 tokens is judged alone, and dense attention must fail it."""
    torch.set_num_threads(1)
    config, budget = family()
    references = checkpoints.build(checkpoints.Case(config), tmp_path)
    prompt = random.Random(1).choices(range(checkpoints.VOCABULARY), k=2600)
    flags = ("--served-model-name", "tiny", "--num-tokens", 4096, "--max-prefill-length", 1000)
    with serve(*flags, *FLAGS, model=tmp_path, expect="ok") as server:
        ids, decoded = generate(server, prompt)
        echoed = echo(server, ids)

    def beyond(model):
        return checkpoints.logprobs(model, ids[:-1])[range(len(ids) - 1), ids[1:]][2048:]

    exact, rounded = beyond(references[torch.float32]), beyond(references[torch.bfloat16])
    for name, module in references[torch.float32].named_modules():
        if name.endswith(".indexer"):
            setattr(module, budget, 4096)
    dense = mean(distances(beyond(references[torch.float32]).tolist(), exact))
    errors = [mean(distances(echoed[2048:], exact)), mean(distances(decoded, exact[-NEW_TOKENS:]))]
    allowed = ALLOWANCE * mean(distances(rounded.tolist(), exact))
    print(f"mean errors in prefill and decode: {errors}; allowed {allowed:.6f}; dense attention {dense:.6f}")
    assert max(errors) <= allowed and errors[0] < dense / 2
