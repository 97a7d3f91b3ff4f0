"""Random weights for the blocks that the synthetic checkpoints share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from synth_quantize import BLOCK, DEVICE, Tensors

VOCAB, TRUNK = 248320, "model.language_model"
KV_HEADS, HEAD_DIM, KEY_HEADS, LINEAR_DIM, CONV = 2, 256, 16, 128, 4
Json = dict[str, Any]
# Stores a stack of matrices, one for each module named.
Pack = Callable[[list[str], torch.Tensor], Tensors]


@dataclass(frozen=True)
class Hybrid:
    """What differs among the models that have Gated DeltaNet layers."""

    hidden: int
    heads: int
    value_heads: int
    expert_width: int
    top_k: int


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


def attention_projections(pack: Pack, at: str, hidden: int, queries: int, keys: int, outputs: int) -> Tensors:
    return {
        **matrices(pack, [f"{at}.q_proj"], queries, hidden),
        **matrices(pack, [f"{at}.k_proj", f"{at}.v_proj"], keys, hidden),
        **matrices(pack, [f"{at}.o_proj"], hidden, outputs, gain=0.4),
    }


def full_attention(pack: Pack, at: str, sizes: Hybrid) -> Tensors:
    outputs = sizes.heads * HEAD_DIM
    return {
        **attention_projections(pack, at, sizes.hidden, 2 * outputs, KV_HEADS * HEAD_DIM, outputs),
        **norms([f"{at}.q_norm", f"{at}.k_norm"], HEAD_DIM, mean=0),
    }


def linear_attention(pack: Pack, at: str, sizes: Hybrid) -> Tensors:
    hidden, heads = sizes.hidden, sizes.value_heads
    value_dim = heads * LINEAR_DIM
    conv_dim = 2 * KEY_HEADS * LINEAR_DIM + value_dim
    return {
        **matrices(pack, [f"{at}.in_proj_qkv"], conv_dim, hidden),
        **matrices(pack, [f"{at}.in_proj_z"], value_dim, hidden),
        **matrices(pack, [f"{at}.out_proj"], hidden, value_dim, gain=0.4),
        f"{at}.in_proj_a.weight": bf16(normal(heads, hidden, std=hidden**-0.5)),
        f"{at}.in_proj_b.weight": bf16(normal(heads, hidden, std=hidden**-0.5)),
        f"{at}.conv1d.weight": bf16(normal(conv_dim, 1, CONV, std=0.5)),
        f"{at}.A_log": bf16(normal(heads, std=1.0) - 2),
        f"{at}.dt_bias": bf16(normal(heads, std=0.5)),
        f"{at}.norm.weight": bf16(1 + normal(LINEAR_DIM, std=0.02)),
    }


def mixture(pack: Pack, at: str, hidden: int, experts: int, width: int, shared: bool) -> Tensors:
    mlps = [f"{at}.experts.{e}" for e in range(experts)] + ([f"{at}.shared_expert"] if shared else [])
    return {
        **matrices(pack, [f"{m}.gate_proj" for m in mlps], width, hidden),
        **matrices(pack, [f"{m}.up_proj" for m in mlps], width, hidden),
        **matrices(pack, [f"{m}.down_proj" for m in mlps], hidden, width, gain=0.7),
        f"{at}.gate.weight": bf16(normal(experts, hidden, std=hidden**-0.5)),
        **({f"{at}.shared_expert_gate.weight": bf16(normal(1, hidden, std=hidden**-0.5))} if shared else {}),
    }


def layer_type(index: int) -> str:
    return "full_attention" if index % 4 == 3 else "linear_attention"


def hybrid_blocks(pack: Pack, at: str, kind: str, experts: int, sizes: Hybrid) -> Tensors:
    """A layer's mixer and its experts."""
    mixer, module = (full_attention, "self_attn") if kind == "full_attention" else (linear_attention, "linear_attn")
    return {
        **mixer(pack, f"{at}.{module}", sizes),
        **mixture(pack, f"{at}.mlp", sizes.hidden, experts, sizes.expert_width, shared=True),
    }


def quantization(unquantized: list[str]) -> Json:
    return {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": unquantized,
    }  # fmt: skip


def hybrid_config(layers: int, experts: int, sizes: Hybrid) -> Json:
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
            "hidden_size": sizes.hidden, "vocab_size": VOCAB, "rms_norm_eps": 1e-6,
            "num_hidden_layers": len(kinds), "layer_types": kinds, "full_attention_interval": 4,
            "num_attention_heads": sizes.heads, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM,
            "attention_bias": False, "attn_output_gate": True, "max_position_embeddings": 262144,
            "linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": sizes.value_heads,
            "linear_key_head_dim": LINEAR_DIM, "linear_value_head_dim": LINEAR_DIM,
            "linear_conv_kernel_dim": CONV, "mamba_ssm_dtype": "float32",
            "num_experts": experts, "num_experts_per_tok": sizes.top_k,
            "moe_intermediate_size": sizes.expert_width, "shared_expert_intermediate_size": sizes.expert_width,
            "eos_token_id": 0, "tie_word_embeddings": False,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
                "mrope_interleaved": True, "mrope_section": [11, 11, 10],
            },
        },
        "quantization_config": quantization(unquantized),
    }  # fmt: skip
