#!/usr/bin/env python3
"""A random model with the shape and statistics of synth_checkpoint.py's, as a Q8_0 GGUF with no tokenizer,
for timing llama.cpp.  synth_gguf.py OUT.gguf [LAYERS EXPERTS]"""

import sys

import gguf
import torch

from synth_checkpoint import normal

layers, experts = (int(n) for n in sys.argv[2:4] or (40, 256))
H, V = 2048, 248320
out = gguf.GGUFWriter(sys.argv[1], "qwen35moe")
for key, value in {
    "block_count": layers, "context_length": 262144, "embedding_length": H, "vocab_size": V,
    "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
    "attention.value_length": 256, "expert_count": experts, "expert_used_count": 8,
    "expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512,
    "ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.time_step_rank": 32,
    "ssm.group_count": 16, "full_attention_interval": 4, "rope.dimension_count": 64,
}.items():  # fmt: skip
    out.add_uint32(f"qwen35moe.{key}", value)
out.add_layer_norm_rms_eps(1e-6)
out.add_rope_freq_base(1e7)
out.add_rope_dimension_sections([11, 11, 10, 0])
out.add_tokenizer_model("none")


def f32(name: str, values: torch.Tensor) -> None:
    out.add_tensor(name, values.float().cpu().numpy())


def q8(name: str, *shape: int, gain: float = 1.0, values: torch.Tensor | None = None) -> None:
    values = normal(*shape, std=gain * shape[-1] ** -0.5) if values is None else values
    blocks = values.view(-1, 32)
    scale = (blocks.abs().amax(1, keepdim=True) / 127).half()
    codes = (blocks / scale.float()).round().clamp(-127, 127).to(torch.int8)
    packed = torch.cat([scale.view(torch.uint8), codes.view(torch.uint8)], 1).view(*values.shape[:-1], -1)
    out.add_tensor(f"{name}.weight", packed.cpu().numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)


q8("token_embd", values=normal(V, H, std=1) + normal(1, H, std=1.1))
q8("output", V, H)
f32("output_norm.weight", torch.ones(H))
for i in range(layers):
    b = f"blk.{i}"
    f32(f"{b}.attn_norm.weight", torch.ones(H))
    f32(f"{b}.post_attention_norm.weight", torch.ones(H))
    if i % 4 == 3:
        q8(f"{b}.attn_q", 8192, H)
        q8(f"{b}.attn_k", 512, H)
        q8(f"{b}.attn_v", 512, H)
        q8(f"{b}.attn_output", H, 4096, gain=0.4)
        f32(f"{b}.attn_q_norm.weight", torch.ones(256))
        f32(f"{b}.attn_k_norm.weight", torch.ones(256))
    else:
        q8(f"{b}.attn_qkv", 8192, H)
        q8(f"{b}.attn_gate", 4096, H)
        q8(f"{b}.ssm_out", H, 4096, gain=0.4)
        q8(f"{b}.ssm_alpha", 32, H)
        q8(f"{b}.ssm_beta", 32, H)
        f32(f"{b}.ssm_conv1d.weight", normal(8192, 4, std=0.5))
        f32(f"{b}.ssm_dt.bias", normal(32, std=0.5))
        f32(f"{b}.ssm_a", -(normal(32, std=1) - 2).exp())
        f32(f"{b}.ssm_norm.weight", torch.ones(128))
    f32(f"{b}.ffn_gate_inp.weight", normal(experts, H, std=H**-0.5))
    f32(f"{b}.ffn_gate_inp_shexp.weight", normal(H, std=H**-0.5))
    for suffix, count in (("exps", (experts,)), ("shexp", ())):
        q8(f"{b}.ffn_gate_{suffix}", *count, 512, H)
        q8(f"{b}.ffn_up_{suffix}", *count, 512, H)
        q8(f"{b}.ffn_down_{suffix}", *count, H, 512, gain=0.7)
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
