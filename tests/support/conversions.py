"""Runs `spillway convert`, and reads what it wrote with other projects' code."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from harness import run

# What llama.cpp's converter may store as one tensor.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# The converter's own type for FP8, which the gguf package lacks.
F8_E4M3 = 43


def convert(model: Path, out: Path, kind: str, *flags: object) -> dict[str, Any]:
    """Converts without Spillway's own verification, and returns the report."""
    done = run("convert", "--model", model, "--out", out, "--format", kind, "--json", "--no-verify", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def load(folder: Path, dtype: torch.dtype = torch.float32, text_only: bool = False) -> Any:
    """transformers' model of a folder, dequantized. It must find each tensor, and have a use for each."""
    config = transformers.AutoConfig.from_pretrained(folder)
    nested = hasattr(config, "vision_config") and not text_only
    auto = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = auto.from_pretrained(folder, config=config, dtype=dtype, output_loading_info=True, **eager)
    assert not any(report.values()), report
    return model


class Reader(gguf.GGUFReader):
    """Leaves out the tensors that the package cannot read."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        super()._build_tensors(start_offs, [field for field in fields if field.parts[4][0] != F8_E4M3])


def read_gguf(files: Iterable[Path]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The architecture's settings, and the values of the tensors."""
    settings: dict[str, Any] = {}
    tensors: dict[str, np.ndarray] = {}
    for reader in map(Reader, files):
        general = ("GGUF.", "general.", "tokenizer.", "split.")
        settings |= {key: field.contents() for key, field in reader.fields.items() if not key.startswith(general)}
        tensors |= {tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return settings, tensors


def assert_same_gguf(ours: Iterable[Path], converters: Iterable[Path]) -> None:
    """Checks that a file has the settings and the tensors of one from llama.cpp's converter."""
    (settings, tensors), (wanted_settings, wanted) = read_gguf(ours), read_gguf(converters)
    for key, value in wanted_settings.items():
        # Those that the converter has wrong or idle are in docs/gguf.md.
        is_idle = key.startswith("nemotron_h_moe.rope.") and not key.endswith("finetuned")
        if not is_idle and not key.endswith(("compress_ratios", "image_token_id", "full_attention_interval")):
            assert settings[key] == value, key
    # Gemma's routers have scales that are tensors in their own right.
    apart = [name for name in wanted if name.endswith("scale") and name not in tensors]
    scales = {name.replace(".scale", ".weight"): wanted.pop(name) for name in apart}
    for name, values in wanted.items():
        module = name.split(".")[-2]
        parts = [name] if name in tensors else [name.replace(module, part) for part in FUSED[module]]
        found = np.concatenate([tensors.pop(part) for part in parts], axis=1 if "_exps.weight" in name else 0)
        values = (values.T * scales.get(name, 1)).T
        np.testing.assert_allclose(found.squeeze(), values.squeeze(), rtol=1e-6, atol=1e-7, err_msg=name)
    assert set(tensors) <= set(scales)
