#!/usr/bin/env python3
"""Write synth_checkpoint.py's Qwen3.6-35B-A3B as a GGUF file: the same random weights, quantized another way.

    synth_gguf.py OUT.gguf [--format TYPE] [--layers N] [--experts N] [--skew S] [--text]

`--text` writes synth_text.py's workload, with its MTP head as one more block.
With q4_k the head is Q6_K, as llama.cpp's quantizer has it, and every other matrix but the routers is Q4_K.
Other types than q8_0, q6_k, q4_k and floats get random blocks, and serve only for timing.
Token N is again the word `tN`, but for the last 270. Needs what synth_checkpoint.py needs, and the file's size in RAM.
"""

import re
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

import synth_checkpoint as synth
import synth_quantize as quantize
import synth_text
from synth_blocks import CONV, HEAD_DIM, KEY_HEADS, KV_HEADS, LINEAR_DIM, TRUNK, VOCAB
from synth_random_blocks import BLOCK_TYPES

ARCHITECTURE, ALIGNMENT = "qwen35moe", 32
# A GGUF type's id and quantizer.
TYPES = {"f32": (0, torch.clone), "q8_0": (8, quantize.q8_0), "q4_k": (12, quantize.q4_k), "q6_k": (14, quantize.q6_k)}
TYPES |= {"f16": (1, Tensor.half), "bf16": (30, lambda rows: rows.bfloat16().view(torch.int16))}
TYPES |= {name: (blocks.gguf_id, blocks) for name, blocks in BLOCK_TYPES.items()}
# The tensors that have another type than the file's other matrices.
EXCEPTIONS = {("output", "q4_k"): "q6_k"} | {
    (tensor, name): "q8_0" for tensor in ("token_embd", "ssm_alpha", "ssm_beta") for name in BLOCK_TYPES
}
NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate", "linear_attn.out_proj": "ssm_out",
    "linear_attn.in_proj_a": "ssm_alpha", "linear_attn.in_proj_b": "ssm_beta", "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt", "linear_attn.norm": "ssm_norm",
    "mlp.gate": "ffn_gate_inp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mtp.fc": "nextn.eh_proj", "mtp.norm": "nextn.shared_head_norm",
    "mtp.pre_fc_norm_embedding": "nextn.enorm", "mtp.pre_fc_norm_hidden": "nextn.hnorm",
}  # fmt: skip
Value = int | float | str | list[int] | list[float] | list[str]


def unpacked(names: list[str], values: Tensor) -> quantize.Tensors:
    """Leaves matrices as floats, and routed experts in one stack."""
    routed = sum(".experts." in name for name in names)
    stack = {names[0].replace(".experts.0.", ".experts."): values[:routed]} if routed else {}
    return stack | dict(zip(names[routed:], values[routed:], strict=True))


def interleaved(values: Tensor, start: int = 0) -> Tensor:
    """From row `start` on, value heads in GGUF's order, where they take the key heads in turn."""
    heads = values[start:].unflatten(0, (KEY_HEADS, synth.VALUE_HEADS // KEY_HEADS, -1))
    return torch.cat([values[:start], heads.transpose(0, 1).flatten(0, 2)])


def converted(name: str, values: Tensor) -> Tensor:
    """What llama.cpp's converter makes of a tensor."""
    if name.endswith("norm") and name != "ssm_norm":
        return values.float() + 1
    if name in ("attn_qkv", "ssm_conv1d"):
        return interleaved(values.squeeze(1), 2 * KEY_HEADS * LINEAR_DIM)
    if name in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return interleaved(values)
    if name == "ssm_a":
        return -interleaved(values).float().exp()
    if name == "ssm_out":
        return interleaved(values.T).T.contiguous()
    return values.flatten() if name == "ffn_gate_inp_shexp" else values


def packed(tensors: quantize.Tensors, matrices: str) -> Iterator[tuple[bytes, Tensor]]:
    """Each tensor's entry in the header, without its offset, and its bytes."""
    for path, values in tensors.items():
        layer, leaf = re.findall(rf"^(?:{TRUNK}\.)?(?:layers\.(\d+)\.)?(.+?)(?:\.weight)?$", path)[0]
        name = NAMES[leaf]
        values = converted(name, values)
        plain = values.dim() == 1 or name in ("ssm_conv1d", "ffn_gate_inp")
        kind, quantizer = TYPES["f32" if plain else EXCEPTIONS.get((name, matrices), matrices)]
        name = (f"blk.{layer}." if layer else "") + name + {"ssm_a": "", "ssm_dt": ".bias"}.get(name, ".weight")
        entry = encoded(name)[1] + struct.pack(f"<I{values.dim()}QI", values.dim(), *reversed(values.shape), kind)
        yield entry, quantize.in_pieces(quantizer, values).cpu()


def encoded(value: Value) -> tuple[int, bytes]:
    """A metadata value's type and bytes. Numbers have 32 bits, and integers a sign only in arrays."""
    if isinstance(value, list):
        kind = 5 if isinstance(value[0], int) else encoded(value[0])[0]
        return 9, struct.pack("<IQ", kind, len(value)) + b"".join(encoded(item)[1] for item in value)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, bool):
        return 7, bytes([value])
    return (4, struct.pack("<I", value)) if isinstance(value, int) else (6, struct.pack("<f", value))


def tokenizer() -> dict[str, Value]:
    """A SentencePiece vocabulary. Every word's prefixes are in it, so that a word merges into one token."""
    pieces, raw = ["▁", "t", "▁t", "▁t1", *"0123456789"], [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [f"▁t{index}" for index in range(2, VOCAB - len(pieces) - len(raw))] + pieces
    normal, unknown, control, byte = 1, 2, 3, 6
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<eos>", "<unk>", *pieces, *raw],
        "tokenizer.ggml.scores": [0.0] * VOCAB,
        "tokenizer.ggml.token_type": [control, unknown] + [normal] * len(pieces) + [byte] * len(raw),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.unknown_token_id": 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": synth.CHAT_TEMPLATE,
    }


def metadata(layers: int, mtp_layers: int, experts: int) -> dict[str, Value]:
    settings: dict[str, Value] = {
        "block_count": layers + mtp_layers, "context_length": 262144,
        "embedding_length": synth.HIDDEN, "vocab_size": VOCAB,
        "attention.head_count": synth.HEADS, "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM, "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6, "expert_count": experts, "expert_used_count": 8,
        "expert_feed_forward_length": synth.EXPERT_WIDTH, "expert_shared_feed_forward_length": synth.EXPERT_WIDTH,
        "ssm.conv_kernel": CONV, "ssm.inner_size": synth.VALUE_HEADS * LINEAR_DIM,
        "ssm.state_size": LINEAR_DIM, "ssm.time_step_rank": synth.VALUE_HEADS, "ssm.group_count": KEY_HEADS,
        "full_attention_interval": 4, "rope.dimension_count": 64, "rope.freq_base": 1e7,
        "rope.dimension_sections": [11, 11, 10, 0],
    }  # fmt: skip
    if mtp_layers:
        settings["nextn_predict_layers"] = mtp_layers
    own = {f"{ARCHITECTURE}.{key}": value for key, value in settings.items()}
    return {"general.architecture": ARCHITECTURE, **own, **tokenizer()}


def write(out: Path, settings: dict[str, Value], tensors: list[tuple[bytes, Tensor]]) -> None:
    with out.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(settings)))
        for key, value in settings.items():
            kind, body = encoded(value)
            file.write(encoded(key)[1] + struct.pack("<I", kind) + body)
        offset = 0
        for entry, data in tensors:
            file.write(entry + struct.pack("<Q", offset))
            offset += data.nbytes + -data.nbytes % ALIGNMENT
        for _, data in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(data.numpy().data)


def with_text(parts: Iterator[quantize.Tensors], layers: int) -> Iterator[quantize.Tensors]:
    """`parts` as the `text` workload. The MTP head is the block after the last layer."""
    for index, layer in enumerate(islice(parts, layers)):
        if index == synth_text.COPIED_LAYER:
            copied = layer
        yield layer
    last = next(parts)
    ends, mtp = synth_text.text_weights(unpacked, synth.HIDDEN, copied)
    yield last | ends
    yield {f"layers.{layers}.{name.removeprefix(synth_text.MTP_LAYER_PREFIX)}": values for name, values in mtp.items()}


def main() -> None:
    parser = synth.options(__doc__, list(dict.fromkeys(["q8_0", *TYPES])))
    parser.add_argument("--text", action="store_true")
    args = parser.parse_args()
    shape = synth.SHAPES[synth.QWEN3_6]
    layers, experts = args.layers or shape.layers, args.experts or shape.experts
    parts = synth.parts(shape, unpacked, layers, experts, args.skew)
    if args.text:
        if layers <= synth_text.COPIED_LAYER:
            parser.error(f"--text needs at least {synth_text.COPIED_LAYER + 1} layers")
        parts = with_text(parts, layers)
    tensors = [tensor for part in parts for tensor in packed(part, args.format)]
    write(args.out, metadata(layers, int(args.text), experts), tensors)


if __name__ == "__main__":
    main()
