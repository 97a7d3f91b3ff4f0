"""Small seeded checkpoints of every architecture, built with transformers.

    python tests/support/checkpoints.py OUT_DIR [CASE...]

transformers names and saves the tensors. They are then stored as the case asks (rounded, quantized,
renamed, sharded), and transformers loads the exact values of what was stored as the reference.
Token N is the word `tN`.
"""

import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa
from transformers.models.qwen4_exp import modeling_qwen4_exp
from transformers.models.qwen4_moe import modeling_qwen4_moe

import quantizers
from int4 import Int4
from quantizers import BLOCK, Quantizer

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]
VOCABULARY = 301
SELECTION_BIAS = "e_score_correction_bias"

# The reference runs on the CPU, but transformers would call these GPU-only kernels wherever they are installed.
sys.modules.update(fla=None, causal_conv1d=None)  # type: ignore[call-overload]
# The indexer's scores often tie at 0. With this setting the earlier group wins, and without it any of them.
for modeling in (modeling_qwen4_exp, modeling_qwen4_moe, modeling_deepseek_v32, modeling_glm_moe_dsa):
    modeling.select_topk_indices = partial(modeling.select_topk_indices, deterministic=True)


@dataclass(frozen=True)
class Case:
    config: Json
    dtype: torch.dtype = torch.bfloat16
    #: How to store the modules whose names end in each pattern. The first that matches applies.
    quantized: dict[str, Quantizer] = field(default_factory=dict)
    #: config.json's `quantization_config`. ModelOpt's is also written to hf_quant_config.json.
    quantization: Json | None = None
    #: Serves config.json as transformers saves it today, rather than as it is spelled here.
    resaved_config: bool = False
    #: Saves tensors as transformers holds them in memory (experts fused), rather than as they were published.
    memory_layout: bool = False
    #: With `memory_layout`, these layers are still stored expert by expert.
    unfused_layers: tuple[int, ...] = ()
    #: Replacements for the starts of tensor names.
    prefixes: dict[str, str] = field(default_factory=dict)
    shards: int = 1
    #: Stores the shards of an n-gram table in FP8, with one scale for all.
    fp8_table: bool = False
    #: Quantizes fused experts one by one, and stores them so, as NVIDIA does Gemma's.
    quantized_apart: bool = False


def settings(model_type: str, *parts: Json, **more: Any) -> Json:
    common = {
        "model_type": model_type, "vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0,
    }  # fmt: skip
    return {key: value for part in (common, *parts, more) for key, value in part.items()}


def multimodal(text: Json) -> Json:
    """The published form of Qwen3.5: the text model nested beside a vision tower."""
    vision = {
        "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2,
        "num_position_embeddings": 4, "out_hidden_size": text["hidden_size"],
    }  # fmt: skip
    outer = {"model_type": text["model_type"].removesuffix("_text"), "tie_word_embeddings": text["tie_word_embeddings"]}
    return outer | {"text_config": text, "vision_config": vision}


def beside_tower(model_type: str, text: Json, /, **vision: Any) -> Json:
    """The published form of Gemma 4, Mistral 3 and Muse-Glimmer."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2} | vision
    outer = {"model_type": model_type, "tie_word_embeddings": text["tie_word_embeddings"]}
    return outer | {"text_config": text, "vision_config": tower}


def gemma4(*parts: Json, **more: Any) -> Json:
    tower = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}
    return beside_tower("gemma4", settings("gemma4_text", *parts, **more), **tower) | {"audio_config": None}


def mistral3(text: Json) -> Json:
    return beside_tower("mistral3", text, model_type="pixtral", head_dim=8, patch_size=2, image_size=8)


def muse_glimmer(*parts: Json, **more: Any) -> Json:
    tower = {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2, "layer_types": ["full_attention"]}
    outer = {"out_hidden_size": 64, "projector_hidden_size": 8}
    return beside_tower("muse_glimmer", settings("muse_glimmer_text", *parts, **more), **tower) | outer


def kimi(*parts: Json, **more: Any) -> Json:
    tower = {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
    return beside_tower("kimi_k25", settings("kimi_k2", *parts, **more), **tower) | {"projection_hidden_size": 16}


def minimax_m3(*parts: Json, **more: Any) -> Json:
    text = {key: it for key, it in settings("", *parts, **more).items() if key != "model_type"}
    return beside_tower("minimax_m3_vl", text, patch_size=2, hidden_size=24) | {"projector_hidden_size": 8}


def block_selection(dim: int, block: int, kept: int) -> Json:
    """MiniMax-M3's, for two key heads and every layer but the first."""
    return {"sparse_attention_config": {
        "use_sparse_attention": True, "sparse_index_dim": dim, "sparse_num_index_heads": 2, "sparse_topk_blocks": kept,
        "sparse_block_size": block, "sparse_score_type": "max", "sparse_init_block": 0, "sparse_local_block": 1,
        "sparse_attention_freq": [0, 1, 1],
    }}  # fmt: skip


def nemotron(*parts: Json, **more: Any) -> Json:
    """It counts its layers and names its epsilon in its own way."""
    config = settings("nemotron_h", *parts, **more)
    return {key: value for key, value in config.items() if key not in ("num_hidden_layers", "rms_norm_eps")}


def block_fp8(scale_type: torch.dtype, suffix: str = "_scale_inv") -> Json:
    """A case's fields for the projections that Qwen's FP8 releases quantize."""
    quantizer = partial(quantizers.fp8_block, scale_type=scale_type, suffix=suffix)
    return {
        "quantized": {r"\.layers\..*(_proj|in_proj_qkv|in_proj_z|in_proj_qkvz|w[123])": quantizer},
        "quantization": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]},
    }


def compressed(quantized: dict[str, Quantizer]) -> Json:
    groups = {
        f"group_{index}": {"targets": [f"re:.*({pattern})$"], "weights": quantizers.COMPRESSED[quantizer]}
        for index, (pattern, quantizer) in enumerate(quantized.items())
    }
    return {"quantized": quantized, "quantization": {"quant_method": "compressed-tensors", "config_groups": groups}}


def modelopt(quantized: dict[str, Quantizer]) -> Json:
    algorithms: dict[Quantizer, Json] = {
        quantizers.fp8_tensor: {"quant_algo": "FP8"},
        quantizers.fp8_channel: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        quantizers.fp8_block_compressed: {"quant_algo": "FP8_PB_WO"},
        quantizers.nvfp4_modelopt: {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    }
    layers = {pattern: algorithms[quantizer] for pattern, quantizer in quantized.items()}
    described = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return {"quantized": quantized, "quantization": described}


# Aligned shapes reach the tuned kernels. Awkward ones leave partial vectors, tiles and FP8 blocks.
# fmt: off
ALIGNED = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
AWKWARD = {
    "hidden_size": 150, "intermediate_size": 139, "num_attention_heads": 3, "num_key_value_heads": 1,
    "head_dim": 24, "rms_norm_eps": 0.05,
}
ALIGNED_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
AWKWARD_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 131}
ALIGNED_HYBRID = ALIGNED | {
    "num_hidden_layers": 4, "head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [6, 5, 5],
    },
}
AWKWARD_HYBRID = AWKWARD | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 12, "linear_value_head_dim": 20,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5,
        "mrope_interleaved": True, "mrope_section": [2, 2, 2],
    },
}
# Qwen3-Next has plain RoPE, in the older spelling.
NEXT = {"rope_parameters": None, "rope_theta": 300.0}
ALIGNED_NEXT = ALIGNED_HYBRID | ALIGNED_EXPERTS | NEXT | {"shared_expert_intermediate_size": 128}
AWKWARD_NEXT = AWKWARD_HYBRID | AWKWARD_EXPERTS | NEXT | {
    "shared_expert_intermediate_size": 45, "partial_rotary_factor": 0.5,
}
# The indexer keeps 16 or 10 tokens, which every prompt but the first outruns. One token in 301 starts n-grams afresh.
FLASH_NEXT = {
    "output_gate_type": "sigmoid", "ple_layer_ids": [2], "ngram_vocab_size_base": 100, "indexer_kv_heads": 1,
    "eos_token_id": 40,
}
ALIGNED_FLASH = ALIGNED_HYBRID | ALIGNED_EXPERTS | FLASH_NEXT | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 32, "linear_value_head_dim": 64,
    "shared_expert_intermediate_size": 128, "hc_lowrank": 64,
    "heads_per_ngram": 4, "split_ngram_parts": 16, "indexer_n_heads": 3, "indexer_head_dim": 64, "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
AWKWARD_FLASH = AWKWARD_HYBRID | AWKWARD_EXPERTS | FLASH_NEXT | {
    "shared_expert_intermediate_size": 45, "hc_count": 3, "hc_lowrank": 21, "ple_layer_ids": [1, 3], "ngram_size": 4,
    "heads_per_ngram": 2, "ple_embed_dim": 42, "ple_conv_kernel_size": 3, "split_ngram_parts": 2, "indexer_n_heads": 2,
    "indexer_head_dim": 14, "indexer_budget": 10, "indexer_compress_ratio": 2,
}
GRANITE = {
    "num_local_experts": 6, "num_experts_per_tok": 3, "embedding_multiplier": 3.0, "attention_multiplier": 0.09,
    "residual_multiplier": 0.6, "logits_scaling": 1.5,
}
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
# GLM-4.5-Air's published settings, but for the sizes.
GLM = {
    "num_hidden_layers": 3, "attention_bias": True, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
    "n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 1, "norm_topk_prob": True,
    "num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000,
    "routed_scaling_factor": 1.0, "use_qk_norm": False,
}
ALIGNED_GLM = ALIGNED | GLM | {"head_dim": 128, "moe_intermediate_size": 128}
AWKWARD_GLM = AWKWARD | GLM | {
    "moe_intermediate_size": 67, "n_shared_experts": 2, "routed_scaling_factor": 1.7, "use_qk_norm": True,
    "rope_theta": 300.0,
}
# Flint's likewise.
FLINT = {
    "num_hidden_layers": 4, "mlp_only_layers": [0], "no_rope_layer_indices": [0, 3], "norm_topk_prob": True,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "router_score_function": "sigmoid", "softmax_type": "learnable", "use_sliding_window": True, "sliding_window": 33,
    "rope_theta": 10000.0,
}
AWKWARD_FLINT = AWKWARD | AWKWARD_EXPERTS | FLINT | {"shared_expert_intermediate_size": 262}
# Gemma-4-26B-A4B's likewise, with its real heads and a cap that binds.
GEMMA = {
    "num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": True, "final_logit_softcapping": 5.0, "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "sliding_window": 33, "tie_word_embeddings": True,
    "use_bidirectional_attention": "vision", "use_double_wide_mlp": False, "pad_token_id": 0,
    "num_key_value_heads": 2, "num_global_key_value_heads": 1,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64}
ALIGNED_GEMMA = ALIGNED | GEMMA | {"hidden_size": 128, "head_dim": 256, "global_head_dim": 512}
AWKWARD_GEMMA = AWKWARD | GEMMA | {"num_attention_heads": 6, "global_head_dim": 40}
# MiniMax-M2.7's.
MINIMAX = {
    "attn_type_list": [1, 1], "mtp_transformer_layers": 1, "num_mtp_modules": 3, "use_mtp": True,
    "num_local_experts": 8, "num_experts_per_tok": 3, "qk_norm_type": "per_layer", "rope_theta": 5000000,
    "scoring_func": "sigmoid", "shared_intermediate_size": 0, "use_qk_norm": True, "use_routing_bias": True,
}
AWKWARD_MINIMAX = AWKWARD | MINIMAX | {"num_attention_heads": 6, "num_key_value_heads": 2, "rotary_dim": 12}
MINIMAX_M3 = {
    "num_hidden_layers": 3, "moe_layer_freq": [0, 1, 1], "num_local_experts": 8, "num_experts_per_tok": 3,
    "n_shared_experts": 1, "scoring_func": "sigmoid", "routed_scaling_factor": 2.0, "hidden_act": "swigluoai",
    "qk_norm_type": "per_head", "rope_theta": 5000000, "partial_rotary_factor": 0.5, "num_mtp_modules": 1,
}
ALIGNED_M3 = ALIGNED | MINIMAX_M3 | block_selection(128, 16, 3) | {
    "head_dim": 128, "rotary_dim": 64, "intermediate_size": 128, "shared_intermediate_size": 128,
    "dense_intermediate_size": 256,
}
AWKWARD_M3 = AWKWARD | MINIMAX_M3 | block_selection(18, 4, 4) | {
    "num_attention_heads": 6, "num_key_value_heads": 2, "rotary_dim": 12, "intermediate_size": 67,
    "shared_intermediate_size": 67, "dense_intermediate_size": 139,
}
# Ministral 3's in transformers, with a temperature that rises within the prompts.
MINISTRAL3 = {
    "pad_token_id": 0, "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 32,
        "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    },
}
# Muse-Glimmer-30B's, with a cap that binds.
MUSE = {
    "num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "layer_rope_theta": [500000.0, 0, 500000.0], "rope_parameters": {"rope_theta": 500000.0, "rope_type": "default"},
    "final_logit_softcapping": 3.0, "output_multiplier": 0.8, "post_norm_eps": 1e-8, "qk_scale_factor": 3.87,
    "hidden_activation": "silu", "sliding_window": 33,
}
AWKWARD_MUSE = AWKWARD | MUSE | {"qk_scale_factor": 2.1}
# Nemotron-3-Nano's, and then what Super adds.
NEMOTRON = {
    "hybrid_override_pattern": "MEM*E", "chunk_size": 32, "conv_kernel": 4, "expand": 2, "layer_norm_epsilon": 1e-5,
    "norm_eps": 1e-5, "mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "n_group": 1, "topk_group": 1,
    "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3, "norm_topk_prob": True,
    "partial_rotary_factor": 1.0, "rope_theta": 10000, "routed_scaling_factor": 2.5, "sliding_window": None,
    "time_step_min": 0.001, "use_bias": False, "use_conv_bias": True,
}
ALIGNED_NEMOTRON = ALIGNED | NEMOTRON | {
    "head_dim": 128, "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 128,
    "moe_intermediate_size": 192, "moe_shared_expert_intermediate_size": 128,
}
LATENT_NEMOTRON = AWKWARD | NEMOTRON | {
    "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 3, "ssm_state_size": 12, "conv_kernel": 3,
    "moe_intermediate_size": 67, "moe_shared_expert_intermediate_size": 45, "moe_latent_size": 38,
    "layer_norm_epsilon": 0.05, "norm_eps": 0.05, "time_step_limit": [0.0, float("inf")],
}
# DeepSeek-V3's, with its real heads and latents where they are aligned.
DEEPSEEK = {
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 4, "topk_group": 2, "n_routed_experts": 12,
    "num_experts_per_tok": 3, "n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1, "attention_bias": False,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1,
        "mscale": 1.0, "mscale_all_dim": 1.0,
    },
}
ALIGNED_MLA = ALIGNED | DEEPSEEK | {
    "num_attention_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "moe_intermediate_size": 128,
}
AWKWARD_MLA = DEEPSEEK | {
    "hidden_size": 150, "intermediate_size": 139, "rms_norm_eps": 0.05, "num_attention_heads": 3,
    "num_key_value_heads": 3, "q_lora_rank": 45, "kv_lora_rank": 38, "qk_nope_head_dim": 14, "qk_rope_head_dim": 10,
    "v_head_dim": 22, "moe_intermediate_size": 67, "n_shared_experts": 2,
}
# What GLM-4.7-Flash and GLM-5 change. A head's 448 rows straddle FP8's blocks.
GLM_MLA = {"n_group": 1, "topk_group": 1, "rope_scaling": None, "rope_theta": 1000000, "rms_norm_eps": 1e-5}
GLM_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
# The indexer keeps 19 tokens, which every prompt but the first outruns.
ALIGNED_DSA = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 19}
AWKWARD_DSA = {"index_n_heads": 7, "index_head_dim": 18, "index_topk": 19}
# As from GLM-5.2 on.
SHARING = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"], "head_dim": 192}
MLA_FP8: Json = block_fp8(torch.float32) | {
    "quantized": {r"\.layers\..*(?<!weights)(_proj|_with_mqa|wq_b|wk)": quantizers.fp8_block},
}
KIMI_INT4 = Int4("pack-quantized", 32, symmetric=True, dtype=torch.bfloat16)
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
PUBLISHED_GPT_OSS = {
    "hidden_size": 2880, "head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 131072, "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
}

CASES = {
    "llama-tied": Case(settings("llama", ALIGNED, tie_word_embeddings=True, rope_theta=100000, rope_scaling=None)),
    "llama-biases-llama3": Case(
        settings("llama", AWKWARD, attention_bias=True, mlp_bias=True, rope_theta=500.0, rope_scaling=LLAMA3),
        torch.float32,
    ),
    "llama-linear-rope": Case(
        settings("llama", ALIGNED, num_key_value_heads=4, rope_scaling={"type": "linear", "factor": 3.0}),
        torch.float16, shards=2,
    ),
    "llama-fbgemm": Case(
        settings("llama", AWKWARD), quantized={"_proj": quantizers.fp8_channel},
        quantization={"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    ),
    "llama-yarn": Case(settings("llama", AWKWARD, rope_theta=900.0, rope_scaling=YARN), resaved_config=True),
    "flint": Case(
        settings("flint", ALIGNED, ALIGNED_EXPERTS, FLINT, head_dim=128, shared_expert_intermediate_size=256),
    ),
    "flint-resaved": Case(
        settings("flint", AWKWARD_FLINT, norm_topk_prob=False), resaved_config=True, memory_layout=True,
    ),
    "glm-air": Case(settings("glm4_moe", ALIGNED_GLM)),
    # GLM-4.5-FP8's format.
    "glm-fp8": Case(settings("glm4_moe", AWKWARD_GLM), shards=2, **compressed({"_proj": quantizers.fp8_channel})),
    "glm-resaved": Case(
        settings("glm4_moe", AWKWARD_GLM, first_k_dense_replace=0, norm_topk_prob=False, attention_bias=False),
        resaved_config=True, memory_layout=True,
    ),
    "deepseek-v3-fp8": Case(settings("deepseek_v3", ALIGNED_MLA), shards=2, **MLA_FP8),
    "deepseek-v3-resaved": Case(
        settings("deepseek_v3", AWKWARD_MLA, q_lora_rank=None, rope_interleave=False, rope_scaling=TUNED_YARN),
        resaved_config=True, memory_layout=True,
    ),
    "kimi-int4": Case(
        kimi(ALIGNED_MLA, n_group=1, topk_group=1, num_nextn_predict_layers=0, routed_scaling_factor=2.827),
        quantized={r"\.experts\..*_proj": KIMI_INT4}, quantization=KIMI_INT4.settings(),
    ),
    "glm-flash": Case(settings("glm4_moe_lite", AWKWARD_MLA, GLM_MLA, partial_rotary_factor=1.0)),
    "deepseek-v3.2": Case(settings("deepseek_v32", AWKWARD_MLA, AWKWARD_DSA)),
    "glm-5-fp8": Case(
        settings("glm_moe_dsa", ALIGNED_MLA, GLM_MLA, GLM_HEADS, ALIGNED_DSA, SHARING), shards=2, **MLA_FP8,
    ),
    "glm-5-resaved": Case(
        settings("glm_moe_dsa", AWKWARD_MLA, GLM_MLA, AWKWARD_DSA, num_hidden_layers=3, index_topk_freq=2),
        resaved_config=True, memory_layout=True,
    ),
    "gemma4-moe": Case(gemma4(ALIGNED_GEMMA, GEMMA_EXPERTS)),
    "gemma4-nvfp4": Case(
        gemma4(AWKWARD_GEMMA, GEMMA_EXPERTS, hidden_size=128), quantized={"experts.*_proj": quantizers.nvfp4_modelopt},
        quantization={"quant_method": "modelopt", "quant_algo": "NVFP4"}, quantized_apart=True,
    ),
    "gemma4-text-only": Case(
        settings("gemma4_text", AWKWARD_GEMMA, GEMMA_EXPERTS, attention_k_eq_v=False, attention_bias=True),
        resaved_config=True,
    ),
    "gemma4-unified": Case(settings("gemma4_unified_text", AWKWARD_GEMMA), resaved_config=True),
    "minimax-m2-fp8": Case(
        settings("minimax_m2", ALIGNED, MINIMAX, head_dim=128, rotary_dim=64, intermediate_size=128), shards=2,
        **block_fp8(torch.float32),
    ),
    "minimax-m2-resaved": Case(settings("minimax_m2", AWKWARD_MINIMAX), resaved_config=True, memory_layout=True),
    "minimax-m3-mxfp8": Case(
        minimax_m3(ALIGNED_M3), shards=2, quantized={r"language_model.*(_proj|w[123])": quantizers.mxfp8},
        quantization={"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    ),
    "minimax-m3-resaved": Case(minimax_m3(AWKWARD_M3, swiglu_alpha=1.2, swiglu_limit=1.1), resaved_config=True),
    "mistral3": Case(mistral3(settings("mistral", AWKWARD, sliding_window=None, rope_theta=1e9))),
    "ministral3": Case(mistral3(settings("ministral3", ALIGNED, MINISTRAL3, head_dim=128, tie_word_embeddings=True))),
    "muse-glimmer": Case(muse_glimmer(ALIGNED, MUSE, head_dim=128)),
    "muse-glimmer-resaved": Case(muse_glimmer(AWKWARD_MUSE, post_norm_eps=0.3), resaved_config=True),
    # The mixture of NVIDIA's Nemotron-3.5-Lightning.
    "nemotron-nvfp4": Case(
        nemotron(ALIGNED_NEMOTRON), shards=2,
        **modelopt({"in_proj|out_proj": quantizers.fp8_tensor, "experts.*_proj|lm_head": quantizers.nvfp4_modelopt}),
    ),
    "nemotron-latent": Case(nemotron(LATENT_NEMOTRON)),
    "nemotron-resaved": Case(
        nemotron(LATENT_NEMOTRON, hybrid_override_pattern="*-ME"), resaved_config=True, memory_layout=True,
    ),
    "granite": Case(settings("granitemoe", ALIGNED, GRANITE, intermediate_size=128, tie_word_embeddings=True)),
    "granite-resaved": Case(
        settings("granitemoe", AWKWARD, GRANITE, head_dim=50, attention_bias=True),
        torch.float16, resaved_config=True, memory_layout=True,
    ),
    "mistral": Case(settings("mistral", ALIGNED, sliding_window=70)),
    "ministral-mixed-parts": Case(
        settings(
            "mistral", ALIGNED, head_dim=64, sliding_window=64, layer_types=["full_attention", "sliding_attention"],
        ),
        resaved_config=True, shards=2,
        **compressed({
            "q_proj|down_proj": quantizers.fp8_channel, "k_proj": quantizers.fp8_tensor,
            "o_proj": quantizers.fp8_block_compressed, "gate_proj": quantizers.mxfp4_compressed,
            "up_proj": quantizers.nvfp4_compressed,
        }),
    ),
    "mixtral-nvfp4": Case(
        settings("mixtral", ALIGNED, num_local_experts=4, intermediate_size=192), shards=2,
        **compressed({"_proj|w[123]": quantizers.nvfp4_compressed}),
    ),
    # The up projections start partway through a block of scales.
    "mixtral-fused-fp8-edges": Case(
        settings("mixtral", AWKWARD, num_local_experts=3, sliding_window=5),
        resaved_config=True, memory_layout=True, **block_fp8(torch.float32),
    ),
    "gpt-oss": Case(settings("gpt_oss", AWKWARD, GPT_OSS, num_hidden_layers=3, sliding_window=19, swiglu_alpha=1.2)),
    "gpt-oss-mxfp4": Case(
        settings("gpt_oss", PUBLISHED_GPT_OSS, GPT_OSS, intermediate_size=192), shards=2,
        quantized={"experts.*_proj": quantizers.mxfp4_gpt_oss}, quantization={"quant_method": "mxfp4"},
    ),
    "qwen2": Case(settings(
        "qwen2", AWKWARD, num_hidden_layers=3, use_sliding_window=True, sliding_window=40, max_window_layers=1,
    )),
    "qwen3-tied": Case(
        settings(
            "qwen3", ALIGNED, head_dim=128, tie_word_embeddings=True, use_sliding_window=True, sliding_window=33,
            max_window_layers=1,
        ),
        torch.float32,
    ),
    "qwen3-fp8-edges-yarn": Case(settings("qwen3", AWKWARD, rope_scaling=TUNED_YARN), **block_fp8(torch.float32)),
    "qwen3-moe-fp8": Case(
        settings("qwen3_moe", ALIGNED, ALIGNED_EXPERTS, head_dim=128, norm_topk_prob=True, rope_theta=1e6),
        shards=3, **block_fp8(torch.float32),
    ),
    "qwen3-moe-fused-modelopt": Case(
        settings("qwen3_moe", ALIGNED, ALIGNED_EXPERTS, moe_intermediate_size=64, num_hidden_layers=3),
        memory_layout=True,
        **modelopt({
            "0.mlp.experts.*": quantizers.nvfp4_modelopt, "1.mlp.experts.*": quantizers.fp8_channel,
            "2.mlp.experts.*": quantizers.fp8_tensor,
        }),
    ),
    "qwen3-moe-dense-layers": Case(
        settings(
            "qwen3_moe", AWKWARD, AWKWARD_EXPERTS, num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3],
            use_sliding_window=True, sliding_window=50,
        ),
        torch.float32, resaved_config=True, memory_layout=True, unfused_layers=(5,),
    ),
    "qwen3-next-fp8": Case(settings("qwen3_next", ALIGNED_NEXT), shards=2, **block_fp8(torch.float32)),
    # The heads of the fused projection start partway through blocks of scales.
    "qwen3-next-fp8-edges": Case(
        settings("qwen3_next", AWKWARD_NEXT, mlp_only_layers=[1], norm_topk_prob=False),
        resaved_config=True, memory_layout=True, **block_fp8(torch.float32),
    ),
    "qwen3.5-tied": Case(multimodal(settings("qwen3_5_text", ALIGNED_HYBRID, tie_word_embeddings=True))),
    "qwen3.5-text-only": Case(
        settings("qwen3_5_text", AWKWARD_HYBRID, attention_bias=True), torch.float32, resaved_config=True,
        prefixes={"model.language_model.": "model."},
    ),
    "qwen3.5-moe-fused": Case(
        multimodal(settings("qwen3_5_moe_text", AWKWARD_HYBRID, AWKWARD_EXPERTS, shared_expert_intermediate_size=45)),
        resaved_config=True, memory_layout=True, prefixes={"model.language_model.": "language_model."},
    ),
    "qwen3.6-moe-fp8": Case(
        multimodal(settings("qwen3_5_moe_text", ALIGNED_HYBRID, ALIGNED_EXPERTS, shared_expert_intermediate_size=128)),
        shards=3, **block_fp8(torch.bfloat16),
    ),
    # The mixture of NVIDIA's release.
    "qwen3.6-moe-nvfp4": Case(
        multimodal(settings("qwen3_5_moe_text", ALIGNED_HYBRID, ALIGNED_EXPERTS, shared_expert_intermediate_size=128)),
        shards=3,
        **modelopt({
            r"\.layers\..*attn.*(_proj|qkv|_z)": quantizers.fp8_tensor,
            r"\.layers\..*mlp.*_proj|lm_head": quantizers.nvfp4_modelopt,
        }),
    ),
    "qwen3.6-moe-fused-e8m0": Case(
        multimodal(settings(
            "qwen3_5_moe_text", ALIGNED_HYBRID, ALIGNED_EXPERTS, moe_intermediate_size=256,
            shared_expert_intermediate_size=128, head_dim=256, num_hidden_layers=2, full_attention_interval=2,
        )),
        memory_layout=True, **block_fp8(torch.float8_e8m0fnu),
    ),
    "qwen3.6-moe-raw-e8m0-edges": Case(
        multimodal(settings("qwen3_5_moe_text", AWKWARD_HYBRID, AWKWARD_EXPERTS, shared_expert_intermediate_size=45)),
        shards=2, **block_fp8(torch.uint8, ".scale"),
        prefixes={"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    ),
    "flash-next-text-only": Case(settings("qwen4_exp_text", AWKWARD_FLASH), resaved_config=True, memory_layout=True),
    "qwen4-moe": Case(multimodal(settings("qwen4_moe_text", AWKWARD_FLASH))),
    "flash-next-fp8": Case(
        multimodal(settings("qwen4_exp_text", ALIGNED_FLASH)), shards=3, fp8_table=True, **block_fp8(torch.bfloat16),
    ),
    "flash-next-nvfp4": Case(
        multimodal(settings("qwen4_exp_text", ALIGNED_FLASH, output_gate_type="silu")), shards=2,
        **modelopt({
            r"\.layers\..*_z": quantizers.fp8_block_compressed,
            r"\.layers\..*(attn.*_proj|qkv|inject_weight)": quantizers.fp8_tensor,
            r"\.layers\..*(mlp.*_proj|weight_down|weight_up)": quantizers.nvfp4_modelopt,
        }),
    ),
}
# fmt: on


def randomize(model: Any) -> None:
    """Makes each block add about as much as the hidden states hold, so that a mistake in any of them shows."""
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        # Norms start at their neutral weight, which is stored as 0 or as 1.
        if name.endswith(("model.norm.weight", "norm_f.weight")):
            values = parameter - 1 + noise  # Mixed signs keep a tied head from repeating its input.
        elif "hc_norm" in name:
            values = parameter + 0.7 + 0.3 * noise  # A mix's sigmoids halve what passes.
        elif "q_norm" in name:
            values = parameter + 1 + 0.3 * noise  # Flat attention would average its values away.
        elif "k_norm" in name and model.config.model_type.startswith("gemma4"):
            values = (parameter + 0.3 * noise) * len(parameter) ** -0.5  # Its scores have no scale but this.
        elif "norm" in name or name.endswith(("router.scale", "per_expert_scale", "mixer.D")):
            values = parameter + 0.3 * noise
        elif name.endswith("A_log"):
            values = noise - 2
        elif name.endswith("sinks"):
            values = 2 + noise
        elif parameter.dim() == 1 or name.endswith("bias") or "conv1d" in name:
            values = 0.5 * noise
        elif (re.search("embed_tokens|model.embeddings", name) and not tied) or "ngram_embedding" in name:
            values = noise
        else:
            gain = 2 if re.search("embed_tokens|lm_head|down_proj|output_linear|o_proj|hyper_connection", name) else 1
            # Gemma divides its router's logits by the root of the width.
            gain = parameter.shape[-1] ** 0.5 if "router.proj" in name else gain
            transposed = model.config.model_type == "gpt_oss" and parameter.dim() == 3
            values = gain * noise * parameter.shape[-2 if transposed else -1] ** -0.5
        parameter.data.copy_(values)
    seed_selection_biases(model)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)


def seed_selection_biases(model: Any) -> None:
    """They start as zeros. Published ones are far from 0, and differ by less than bfloat16 can hold there."""
    for name, buffer in model.named_buffers():
        if name.endswith(SELECTION_BIAS):
            buffer.copy_(30 + 0.2 * torch.randn(buffer.shape))


def store(case: Case, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The tensors in the case's formats, and the float32 values that those stand for."""
    stored: Tensors = {}
    exact: Tensors = {}
    for name, tensor in sorted(tensors.items()):
        module = name.removesuffix(".weight")
        quantizer = next((way for pattern, way in case.quantized.items() if re.search(f"({pattern})$", module)), None)
        if case.fp8_table and ".shard_" in name:
            scale = torch.tensor([0.011])
            parts, exact[name] = quantizers.fp8(tensor, scale, {})
            stored |= {name: parts[""], name.partition("shard_")[0] + "weight_scale": scale}
        elif not tensor.is_floating_point():
            stored[name] = exact[name] = tensor
        elif quantizer and case.quantized_apart and tensor.dim() == 3:
            at, _, leaf = name.rpartition(".")
            sides, values = leaf.removesuffix("_proj").split("_"), []
            for index, matrix in enumerate(tensor.flatten(0, 1).chunk(len(tensor) * len(sides))):
                parts, value = quantizer(matrix.clone())
                own = f"{at}.{index // len(sides)}.{sides[index % len(sides)]}_proj"
                stored |= {
                    own + (suffix if suffix[:1] == "." else f".weight{suffix}"): it for suffix, it in parts.items()
                }
                values.append(value)
            exact[name] = torch.cat(values).view(tensor.shape)
        elif quantizer:
            parts, exact[name] = quantizer(tensor)
            stored |= {(module if suffix.startswith(".") else name) + suffix: part for suffix, part in parts.items()}
        else:
            stored[name] = tensor if name.endswith(("A_log", SELECTION_BIAS)) else tensor.to(case.dtype)
            exact[name] = stored[name].float()
    return stored, exact


def unfuse_experts(tensors: Tensors, at: str) -> None:
    if f"{at}.gate_up_proj" in tensors:
        tensors[f"{at}.gate_proj"], tensors[f"{at}.up_proj"] = tensors.pop(f"{at}.gate_up_proj").chunk(2, dim=1)
    for part in [part for part in ("gate", "up", "down") if f"{at}.{part}_proj" in tensors]:
        stack = tensors.pop(f"{at}.{part}_proj")
        tensors |= {f"{at}.{expert}.{part}_proj.weight": matrix.clone() for expert, matrix in enumerate(stack)}


def rearrange(case: Case, tensors: Tensors) -> Tensors:
    tensors = dict(tensors)
    for layer in case.unfused_layers:
        unfuse_experts(tensors, f"model.layers.{layer}.mlp.experts")
    if "text_config" in case.config and case.config["model_type"].startswith("qwen"):
        for name in ("mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.input_layernorm.weight"):
            tensors[name] = torch.full((3,), torch.nan)
    for old, new in case.prefixes.items():
        tensors = {re.sub(f"^{re.escape(old)}", new, name): tensor for name, tensor in tensors.items()}
    return tensors


def write_weights(folder: Path, tensors: Tensors, shards: int = 1) -> None:
    """Deals tensors to the shards in turn, which parts matrices from their scales."""
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    homes = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def write_tokenizer(folder: Path) -> None:
    vocab = {"<eos>": 0, "<unk>": 1} | {f"t{i}": i for i in range(2, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<eos>", "chat_template": "{% for m in messages %}{{ m.content }} {% endfor %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def build(name: str | Case, folder: Path) -> dict[torch.dtype, Any]:
    """Writes a case's checkpoint, and returns transformers' model of it in float32 and in bfloat16."""
    case = CASES[name] if isinstance(name, str) else name
    auto = (
        transformers.AutoModelForImageTextToText if "text_config" in case.config else transformers.AutoModelForCausalLM
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch)
        (plain / "config.json").write_text(json.dumps(case.config))
        model = auto.from_config(transformers.AutoConfig.from_pretrained(plain), dtype=torch.float32)
        randomize(model)
        model.save_pretrained(plain / "saved", save_original_format=not case.memory_layout)
        stored, exact = store(case, load_file(plain / "saved/model.safetensors"))
        if case.resaved_config:
            shutil.copy(plain / "saved/config.json", plain)
        config = json.loads((plain / "config.json").read_text())
        write_weights(plain, exact)
        references = {}
        for dtype in (torch.float32, torch.bfloat16):
            references[dtype], report = auto.from_pretrained(
                plain,
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
            )
            assert not any(report.values()), report

    folder.mkdir(parents=True, exist_ok=True)
    if case.quantization:
        config["quantization_config"] = case.quantization
        if case.quantization["quant_method"] == "modelopt":
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": case.quantization}))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_weights(folder, rearrange(case, stored), case.shards)
    write_tokenizer(folder)
    return references


def logprobs(model: Any, ids: list[int]) -> torch.Tensor:
    """Row i holds the log-probabilities of the token after `ids[i]`."""
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)


if __name__ == "__main__":
    out, *names = sys.argv[1:]
    for chosen in names or CASES:
        build(chosen, Path(out) / chosen)
