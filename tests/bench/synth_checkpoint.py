#!/usr/bin/env python3
"""Write a random-weight checkpoint with the exact shape and storage of Qwen3.6-35B-A3B-FP8.

It is for speed and memory measurements where the published weights cannot be had. Its text is
noise. Any engine that reads the published checkpoint reads this one, so engines can be compared
on identical bytes. Needs torch, safetensors and tokenizers; about a minute on a GPU host.

    synth_checkpoint.py OUT_DIR [--shape NAME] [--format fp8|nvfp4] [--layers N] [--experts N] [--skew S]

`--shape qwen3-30b-a3b` writes Qwen3-30B-A3B-FP8's shape instead: softmax attention in all 48 layers,
128 experts and no shared one. `--format nvfp4` stores the same weights as NVIDIA's Qwen3.6-35B-A3B-NVFP4
does: experts and the head in NVFP4, and other projections in FP8 with one scale each.

Routing: every embedding shares one common direction of length `--skew`, which makes some experts
more popular than others. The default puts an LRU cache of 37% of the experts near the 84% hit rate
published for the real model; 0 gives near-uniform routing, the worst case. This popularity never
shifts, as a real model's does, so choose cache policies on a real model's routing, not on this.
Sample at temperature 1: greedy decoding of random weights can loop, and a loop always hits.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import synth_quantize as quantize
from synth_quantize import BLOCK, DEVICE, HEAD, Tensors

HIDDEN, VOCAB, EXPERT_WIDTH = 2048, 248320, 512
HEADS, KV_HEADS, HEAD_DIM = 16, 2, 256
KEY_HEADS, VALUE_HEADS, LINEAR_DIM, CONV = 16, 32, 128, 4
QWEN3_6, TRUNK = "qwen3.6-35b-a3b", "model.language_model"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
QWEN3_VOCAB, QWEN3_EXPERT_WIDTH = 151936, 768
QWEN3_HEADS, QWEN3_KV_HEADS, QWEN3_HEAD_DIM = 32, 4, 128
Json = dict[str, Any]
# Stores a stack of matrices, one for each module named.
Pack = Callable[[list[str], torch.Tensor], Tensors]


@dataclass(frozen=True)
class Shape:
    """A published model. `layer` takes an index and `config` a layer count, each before the expert count."""

    layers: int
    experts: int
    vocab: int
    trunk: str
    norm_mean: float
    layer: Callable[[Pack, int, int], Tensors]
    config: Callable[[int, int], Json]


def normal(*shape: int, std: float) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE).mul_(std)


def bf16(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.bfloat16).cpu()


def matrices(pack: Pack, names: list[str], rows: int, cols: int, gain: float = 1.0) -> Tensors:
    """One matrix per name, keeping unit-variance inputs at variance gain²."""
    return pack(names, normal(len(names), rows, cols, std=gain * cols**-0.5))


def norms(names: list[str], width: int, mean: float) -> Tensors:
    """Qwen3.6 stores a norm's weight less one, so its mean is 0; Qwen3's is 1."""
    return {f"{name}.weight": bf16(mean + normal(width, std=0.02)) for name in names}


def attention_projections(pack: Pack, at: str, queries: int, keys: int, outputs: int) -> Tensors:
    return {
        **matrices(pack, [f"{at}.q_proj"], queries, HIDDEN),
        **matrices(pack, [f"{at}.k_proj", f"{at}.v_proj"], keys, HIDDEN),
        **matrices(pack, [f"{at}.o_proj"], HIDDEN, outputs, gain=0.4),
    }


def full_attention(pack: Pack, at: str) -> Tensors:
    return {
        **attention_projections(pack, at, 2 * HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, HEADS * HEAD_DIM),
        **norms([f"{at}.q_norm", f"{at}.k_norm"], HEAD_DIM, mean=0),
    }


def linear_attention(pack: Pack, at: str) -> Tensors:
    value_dim = VALUE_HEADS * LINEAR_DIM
    conv_dim = 2 * KEY_HEADS * LINEAR_DIM + value_dim
    return {
        **matrices(pack, [f"{at}.in_proj_qkv"], conv_dim, HIDDEN),
        **matrices(pack, [f"{at}.in_proj_z"], value_dim, HIDDEN),
        **matrices(pack, [f"{at}.out_proj"], HIDDEN, value_dim, gain=0.4),
        f"{at}.in_proj_a.weight": bf16(normal(VALUE_HEADS, HIDDEN, std=HIDDEN**-0.5)),
        f"{at}.in_proj_b.weight": bf16(normal(VALUE_HEADS, HIDDEN, std=HIDDEN**-0.5)),
        f"{at}.conv1d.weight": bf16(normal(conv_dim, 1, CONV, std=0.5)),
        f"{at}.A_log": bf16(normal(VALUE_HEADS, std=1.0) - 2),
        f"{at}.dt_bias": bf16(normal(VALUE_HEADS, std=0.5)),
        f"{at}.norm.weight": bf16(1 + normal(LINEAR_DIM, std=0.02)),
    }


def mixture(pack: Pack, at: str, experts: int, width: int, shared: bool) -> Tensors:
    mlps = [f"{at}.experts.{e}" for e in range(experts)] + ([f"{at}.shared_expert"] if shared else [])
    return {
        **matrices(pack, [f"{m}.gate_proj" for m in mlps], width, HIDDEN),
        **matrices(pack, [f"{m}.up_proj" for m in mlps], width, HIDDEN),
        **matrices(pack, [f"{m}.down_proj" for m in mlps], HIDDEN, width, gain=0.7),
        f"{at}.gate.weight": bf16(normal(experts, HIDDEN, std=HIDDEN**-0.5)),
        **({f"{at}.shared_expert_gate.weight": bf16(normal(1, HIDDEN, std=HIDDEN**-0.5))} if shared else {}),
    }


def layer_type(index: int) -> str:
    return "full_attention" if index % 4 == 3 else "linear_attention"


def qwen3_6_layer(pack: Pack, index: int, experts: int) -> Tensors:
    at = f"{TRUNK}.layers.{index}"
    full = layer_type(index) == "full_attention"
    return {
        **(full_attention(pack, f"{at}.self_attn") if full else linear_attention(pack, f"{at}.linear_attn")),
        **mixture(pack, f"{at}.mlp", experts, EXPERT_WIDTH, shared=True),
        **norms([f"{at}.input_layernorm", f"{at}.post_attention_layernorm"], HIDDEN, mean=0),
    }


def qwen3_layer(pack: Pack, index: int, experts: int) -> Tensors:
    at, queries = f"model.layers.{index}", QWEN3_HEADS * QWEN3_HEAD_DIM
    return {
        **attention_projections(pack, f"{at}.self_attn", queries, QWEN3_KV_HEADS * QWEN3_HEAD_DIM, queries),
        **norms([f"{at}.self_attn.q_norm", f"{at}.self_attn.k_norm"], QWEN3_HEAD_DIM, mean=1),
        **mixture(pack, f"{at}.mlp", experts, QWEN3_EXPERT_WIDTH, shared=False),
        **norms([f"{at}.input_layernorm", f"{at}.post_attention_layernorm"], HIDDEN, mean=1),
    }


def ends(pack: Pack, shape: Shape, skew: float) -> Tensors:
    embedding = bf16(normal(shape.vocab, HIDDEN, std=1.0).add_(normal(1, HIDDEN, std=skew)))
    return {
        f"{shape.trunk}.embed_tokens.weight": embedding,
        **norms([f"{shape.trunk}.norm"], HIDDEN, shape.norm_mean),
        **matrices(pack, [HEAD], shape.vocab, HIDDEN),
    }


def quantization(unquantized: list[str]) -> Json:
    return {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": unquantized,
    }  # fmt: skip


def modelopt_quantization(names: list[str]) -> Json:
    """One entry for each quantized module, where all of a layer's routed experts count as one."""
    algorithms: Json = {"input_scale": {"quant_algo": "FP8"}}
    algorithms["weight_scale_2"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    leaves = (name.rsplit(".", 1) for name in names)
    modules = {re.sub(r"(?<=\.experts)\..*", "", at): algorithms[leaf] for at, leaf in leaves if leaf in algorithms}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": modules}


def qwen3_6_config(layers: int, experts: int) -> Json:
    kinds = [layer_type(index) for index in range(layers)]
    unquantized = ["lm_head", f"{TRUNK}.embed_tokens"]
    for index, kind in enumerate(kinds):
        leaves = ["mlp.gate", "mlp.shared_expert_gate"]
        if kind == "linear_attention":
            leaves += ["linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"]
        unquantized += [f"{TRUNK}.layers.{index}.{leaf}" for leaf in leaves]
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "transformers_version": "5.2.0",
        "tie_word_embeddings": False,
        "text_config": {
            "model_type": "qwen3_5_moe_text", "dtype": "bfloat16", "hidden_act": "silu",
            "hidden_size": HIDDEN, "vocab_size": VOCAB, "rms_norm_eps": 1e-6,
            "num_hidden_layers": len(kinds), "layer_types": kinds, "full_attention_interval": 4,
            "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM,
            "attention_bias": False, "attn_output_gate": True, "max_position_embeddings": 262144,
            "linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS,
            "linear_key_head_dim": LINEAR_DIM, "linear_value_head_dim": LINEAR_DIM,
            "linear_conv_kernel_dim": CONV, "mamba_ssm_dtype": "float32",
            "num_experts": experts, "num_experts_per_tok": 8,
            "moe_intermediate_size": EXPERT_WIDTH, "shared_expert_intermediate_size": EXPERT_WIDTH,
            "eos_token_id": 0, "tie_word_embeddings": False,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
                "mrope_interleaved": True, "mrope_section": [11, 11, 10],
            },
        },
        "quantization_config": quantization(unquantized),
    }  # fmt: skip


def qwen3_config(layers: int, experts: int) -> Json:
    return {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "transformers_version": "4.51.0",
        "torch_dtype": "bfloat16", "hidden_act": "silu", "hidden_size": HIDDEN, "vocab_size": QWEN3_VOCAB,
        "rms_norm_eps": 1e-6, "num_hidden_layers": layers, "max_position_embeddings": 40960, "rope_theta": 1e6,
        "num_attention_heads": QWEN3_HEADS, "num_key_value_heads": QWEN3_KV_HEADS, "head_dim": QWEN3_HEAD_DIM,
        "attention_bias": False, "intermediate_size": 6144, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": QWEN3_EXPERT_WIDTH,
        "norm_topk_prob": True, "eos_token_id": 0, "tie_word_embeddings": False,
        "quantization_config": quantization(["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(layers))]),
    }  # fmt: skip


SHAPES = {
    QWEN3_6: Shape(40, 256, VOCAB, TRUNK, 0, qwen3_6_layer, qwen3_6_config),
    "qwen3-30b-a3b": Shape(48, 128, QWEN3_VOCAB, "model", 1, qwen3_layer, qwen3_config),
}


def write_tokenizer(out: Path, size: int) -> None:
    """Token N is the word `tN`, so a client can write a prompt of an exact length."""
    vocab = {"<eos>": 0, "<unk>": 1} | {f"t{i}": i for i in range(2, size)}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(out / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    (out / "tokenizer_config.json").write_text(json.dumps(settings))


def parts(shape: Shape, pack: Pack, layers: int, experts: int, skew: float) -> Iterator[Tensors]:
    """Each layer's tensors, and then the rest. The weights do not depend on `pack`."""
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.set_num_threads(1)  # the host only copies small tensors; more threads just spin
    yield from (shape.layer(pack, index, experts) for index in range(layers))
    yield ends(pack, shape, skew)


def options(description: str | None, formats: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--format", choices=formats, default=formats[0])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--skew", type=float, default=1.1)
    return parser


def main() -> None:
    packs = {"fp8": quantize.fp8_blocks, "nvfp4": quantize.modelopt}
    parser = options(__doc__, list(packs))
    parser.add_argument("--shape", choices=SHAPES, default=QWEN3_6)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    layers, experts = args.layers or shape.layers, args.experts or shape.experts
    args.out.mkdir(parents=True, exist_ok=True)

    shard_of: dict[str, str] = {}
    with ThreadPoolExecutor(4) as writers:
        writes = []
        for index, tensors in enumerate(parts(shape, packs[args.format], layers, experts, args.skew)):
            shard = f"model-{index + 1:05}-of-{layers + 1:05}.safetensors"
            shard_of |= dict.fromkeys(tensors, shard)
            writes.append(writers.submit(save_file, tensors, args.out / shard, {"format": "pt"}))
        for write in writes:
            write.result()
    (args.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    config = shape.config(layers, experts)
    if args.format == "nvfp4":
        config["quantization_config"] = modelopt_quantization(list(shard_of))
    (args.out / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(args.out, shape.vocab)


if __name__ == "__main__":
    main()
