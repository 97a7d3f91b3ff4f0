"""The parts of Qwen3.8-Flash-Next, for synth_checkpoint.py."""

import itertools
import math

import torch

from synth_blocks import CONV, TRUNK, Hybrid, Json, Pack, bf16, hybrid_blocks, hybrid_config, layer_type, normal, norms
from synth_quantize import Tensors

SIZES = Hybrid(hidden=2560, heads=24, value_heads=48, expert_width=640, top_k=10)
HIDDEN, STREAMS, RANK = SIZES.hidden, 4, 320
ALL = STREAMS * HIDDEN
INDEX_HEADS, INDEX_DIM = 4, 128
NGRAM_LAYER, NGRAM_HEADS, NGRAM_ROWS, TABLE_SHARDS = 1, 16, 20_000_000, 128
MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)


def plain(module: str, rows: int, cols: int, gain: float = 1.0) -> Tensors:
    return {f"{module}.weight": bf16(normal(rows, cols, std=gain * cols**-0.5))}


def mix(at: str, gated: bool = True) -> Tensors:
    """Its sigmoids halve a block's input, so its norm doubles it."""
    return {
        **norms([f"{at}.hc_norm"], ALL, mean=1),
        **plain(f"{at}.input_mix_weight_down", RANK, ALL, gain=2),
        **plain(f"{at}.input_mix_weight_up", ALL, RANK),
        **(plain(f"{at}.block_inject_weight", STREAMS, ALL) if gated else {}),
    }


def last_mix() -> Tensors:
    return mix(f"{TRUNK}.hyper_connection_mixer", gated=False)


def layer(pack: Pack, index: int, experts: int) -> Tensors:
    at, kind = f"{TRUNK}.layers.{index}", layer_type(index)
    tensors = hybrid_blocks(pack, at, kind, experts, SIZES)
    if kind == "full_attention":
        tensors |= plain(f"{at}.self_attn.indexer.index_qk_proj", (INDEX_HEADS + 1) * INDEX_DIM, HIDDEN)
        tensors |= norms([f"{at}.self_attn.indexer.{side}_layernorm" for side in "qk"], INDEX_DIM, mean=0)
    tensors |= mix(f"{at}.attn_hyper_connection") | mix(f"{at}.mlp_hyper_connection")
    if index == NGRAM_LAYER:
        tensors |= plain(f"{at}.ple.key_proj", ALL, HIDDEN) | plain(f"{at}.ple.value_proj", HIDDEN, HIDDEN)
        tensors |= norms([f"{at}.ple.norm_{of}" for of in ("key", "query", "conv")], ALL, mean=0)
        tensors[f"{at}.ple.conv1d.weight"] = bf16(normal(ALL, 1, CONV, std=0.2))
    return tensors


def table(min_rows: int) -> list[Tensors]:
    """The hash's constants, and then each shard. Shards are windows on the same noise, so they take no time to make."""
    at, cols = f"{TRUNK}.layers.{NGRAM_LAYER}.ple.ple_embedding", HIDDEN // NGRAM_HEADS
    primes = (n for n in itertools.count(max(min_rows, 2)) if all(n % by for by in range(2, math.isqrt(n) + 1)))
    sizes = torch.tensor(list(itertools.islice(primes, NGRAM_HEADS)))
    rows = -(-int(sizes.sum()) // TABLE_SHARDS)
    noise = normal(rows + TABLE_SHARDS, cols, std=64).clamp_(-448, 448).to(torch.float8_e4m3fn).cpu()
    constants = {
        f"{at}.layer_multipliers": torch.tensor(MULTIPLIERS),
        f"{at}.ngram_heads_vocab_sizes": sizes,
        f"{at}.ngram_heads_offsets": sizes.cumsum(0) - sizes,
        f"{at}.ngram_embedding.weight_scale": torch.tensor([1 / 64]),
    }
    return [constants, *({f"{at}.ngram_embedding.shard_{i}.weight": noise[i : i + rows]} for i in range(TABLE_SHARDS))]


def config(layers: int, experts: int) -> Json:
    whole = hybrid_config(layers, experts, SIZES)
    whole["text_config"] |= {
        "model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "hc_count": STREAMS, "hc_lowrank": RANK,
        "indexer_n_heads": INDEX_HEADS, "indexer_kv_heads": 1, "indexer_head_dim": INDEX_DIM, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "ple_layer_ids": [NGRAM_LAYER + 1] if layers > NGRAM_LAYER else [],
        "ple_embed_dim": HIDDEN, "ple_conv_kernel_size": CONV, "ngram_size": 3, "heads_per_ngram": NGRAM_HEADS // 2,
        "split_ngram_parts": TABLE_SHARDS,
    }  # fmt: skip
    whole["quantization_config"]["modules_to_not_convert"] += ["hyper_connection", "indexer", "ple"]
    return whole | {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp"}
