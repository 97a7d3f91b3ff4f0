#!/usr/bin/env python3
"""Write some layers of an MLA model with random weights, in its published shapes and storage.

    synth_mla.py OUT_DIR [--shape NAME] [--layers N] [--experts N] [--skew S]

The first layer is dense. Each of the others takes 9.1 GiB of kimi-k2.6 (INT4 experts, the rest bf16), 10.7 GiB of
deepseek-v3.2 and 9.2 GiB of glm-5.2 (both FP8), and 1.2 GiB of glm-4.7-flash (bf16). Routing and the tokenizer are as
in synth_checkpoint.py.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from synth_blocks import Json, Pack, bf16, matrices, normal, norms
from synth_checkpoint import write_tokenizer
from synth_quantize import BLOCK, Tensors, fp8_blocks, named

RANK, ROTATED, INDEX_DIM, INT4_GROUP = 512, 64, 128, 32
#: Experts in one file, which bounds the memory that writing takes.
RUN = 32
COMMON = {
    "first_k_dense_replace": 1, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "kv_lora_rank": RANK, "qk_rope_head_dim": ROTATED, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
    "norm_topk_prob": True, "max_position_embeddings": 163840, "rope_theta": 1e6, "eos_token_id": 0,
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": INT4_GROUP}
INT4 = {
    "quant_method": "compressed-tensors", "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": [r"re:.*\.experts\..*"], "weights": INT4_WEIGHTS}},
}  # fmt: skip
DEEPSEEK = {
    "hidden_size": 7168, "intermediate_size": 18432, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
GLM = {"qk_nope_head_dim": 192, "v_head_dim": 256, "vocab_size": 154880}
SHAPES: dict[str, Json] = {
    "kimi-k2.6": DEEPSEEK | {
        "model_type": "deepseek_v3", "num_attention_heads": 64, "n_routed_experts": 384, "vocab_size": 163840,
        "quantization_config": INT4,
    },
    "deepseek-v3.2": DEEPSEEK | {
        "model_type": "deepseek_v32", "num_attention_heads": 128, "n_routed_experts": 256, "n_group": 8,
        "topk_group": 4, "vocab_size": 129280, "index_n_heads": 64, "quantization_config": FP8,
    },
    "glm-5.2": GLM | {
        "model_type": "glm_moe_dsa", "hidden_size": 6144, "intermediate_size": 12288, "q_lora_rank": 2048,
        "num_attention_heads": 64, "n_routed_experts": 256, "index_n_heads": 32, "index_topk_freq": 4,
        "index_skip_topk_offset": 1, "quantization_config": FP8,
    },
    "glm-4.7-flash": GLM | {
        "model_type": "glm4_moe_lite", "hidden_size": 2048, "intermediate_size": 10240, "q_lora_rank": 768,
        "num_attention_heads": 20, "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
    },
}  # fmt: skip


def plain(names: list[str], values: torch.Tensor) -> Tensors:
    return named(names, weight=values.to(torch.bfloat16))


def fp8(names: list[str], values: torch.Tensor) -> Tensors:
    """Rows may end partway through a block."""
    rows = values.shape[1]
    stored = fp8_blocks(names, torch.nn.functional.pad(values, (0, 0, 0, -rows % BLOCK)))
    return {name: tensor[:rows] if name.endswith(".weight") else tensor for name, tensor in stored.items()}


def int4(names: list[str], values: torch.Tensor) -> Tensors:
    groups = values.unflatten(2, (-1, INT4_GROUP))
    scales = (groups.abs().amax(3, keepdim=True) / 7).to(torch.bfloat16)
    codes = (groups.div_(scales).round_().clamp_(-8, 7) + 8).to(torch.uint8).view_as(values)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
    return named(names, weight_packed=packed, weight_scale=scales[..., 0])


def mlps(pack: Pack, modules: list[str], hidden: int, width: int) -> Tensors:
    return {
        **matrices(pack, [f"{module}.gate_proj" for module in modules], width, hidden),
        **matrices(pack, [f"{module}.up_proj" for module in modules], width, hidden),
        **matrices(pack, [f"{module}.down_proj" for module in modules], hidden, width, gain=0.4),
    }


def attention(pack: Pack, at: str, config: Json, has_indexer: bool) -> Tensors:
    hidden, heads, low = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    keys, values = heads * config["qk_nope_head_dim"], heads * config["v_head_dim"]
    shapes = {
        "q_a_proj": (low, hidden), "q_b_proj": (keys + heads * ROTATED, low),
        "kv_a_proj_with_mqa": (RANK + ROTATED, hidden), "kv_b_proj": (keys + values, RANK), "o_proj": (hidden, values),
    }  # fmt: skip
    tensors = norms([f"{at}.q_a_layernorm"], low, mean=1) | norms([f"{at}.kv_a_layernorm"], RANK, mean=1)
    if has_indexer:
        shapes |= {"indexer.wq_b": (config["index_n_heads"] * INDEX_DIM, low), "indexer.wk": (INDEX_DIM, hidden)}
        tensors |= matrices(plain, [f"{at}.indexer.weights_proj"], config["index_n_heads"], hidden)
        tensors |= norms([f"{at}.indexer.k_norm"], INDEX_DIM, mean=1)
        tensors[f"{at}.indexer.k_norm.bias"] = bf16(normal(INDEX_DIM, std=0.02))
    for module, (rows, cols) in shapes.items():
        tensors |= matrices(pack, [f"{at}.{module}"], rows, cols, gain=0.4 if module == "o_proj" else 1)
    return tensors


def files(config: Json, skew: float) -> Iterator[Tensors]:
    hidden, vocab, experts = config["hidden_size"], config["vocab_size"], config["n_routed_experts"]
    quantization, width = config.get("quantization_config"), config["moe_intermediate_size"]
    dense = fp8 if quantization == FP8 else plain
    routed = int4 if quantization == INT4 else dense
    for index in range(config["num_hidden_layers"]):
        at = f"model.layers.{index}"
        has_indexer = "index_n_heads" in config and index % config.get("index_topk_freq", 1) == 0
        yield attention(dense, f"{at}.self_attn", config, has_indexer)
        yield norms([f"{at}.input_layernorm", f"{at}.post_attention_layernorm"], hidden, mean=1)
        if index == 0:
            yield mlps(dense, [f"{at}.mlp"], hidden, config["intermediate_size"])
            continue
        router = matrices(plain, [f"{at}.mlp.gate"], experts, hidden)
        router[f"{at}.mlp.gate.e_score_correction_bias"] = torch.zeros(experts)
        yield router | mlps(dense, [f"{at}.mlp.shared_experts"], hidden, width)
        for first in range(0, experts, RUN):
            yield mlps(routed, [f"{at}.mlp.experts.{e}" for e in range(experts)][first : first + RUN], hidden, width)
    embedding = bf16(normal(vocab, hidden, std=1.0).add_(normal(1, hidden, std=skew)))
    yield {"model.embed_tokens.weight": embedding} | norms(["model.norm"], hidden, mean=1)
    yield matrices(plain, ["lm_head"], vocab, hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="kimi-k2.6")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--skew", type=float, default=1.1)
    args = parser.parse_args()
    config: Json = COMMON | SHAPES[args.shape] | {"num_hidden_layers": args.layers}
    config["num_key_value_heads"] = config["num_attention_heads"]
    config["n_routed_experts"] = args.experts or config["n_routed_experts"]
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    shard_of: dict[str, str] = {}
    for index, tensors in enumerate(files(config, args.skew)):
        shard = f"model-{index + 1:05}.safetensors"
        shard_of |= dict.fromkeys(tensors, shard)
        save_file(tensors, args.out / shard, {"format": "pt"})
    (args.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    (args.out / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(args.out, config["vocab_size"])


if __name__ == "__main__":
    main()
