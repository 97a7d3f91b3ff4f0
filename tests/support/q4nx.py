"""Q4NX in numpy, from the format's formulas and apart from Spillway's own code. check_q4nx.py holds its tiles
against golden files from another converter.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
import transformers
from safetensors.torch import save_file

import harness

Tensors = dict[str, torch.Tensor]
Q4_1, Q8_0, Q4_K = 5120, 8704, 4736
TYPES = {Q4_1: gguf.GGMLQuantizationType.Q4_1, Q8_0: gguf.GGMLQuantizationType.Q8_0}
ROW, COLUMN = numpy.mgrid[:32, :256]
SCALE = 32 * (COLUMN // 32) + ROW
NAMES = {
    "language_model.": "", "in_proj_qkv": "qkv_proj", "linear_attn.in_proj_z": "self_attn.gate_proj",
    "in_proj_a": "ssm_alpha_proj", "in_proj_b": "ssm_beta_proj", "out_proj": "ssm_out_proj", "conv1d": "ssm_conv1d",
    "linear_attn.norm": "linear_attn.ssm_norm", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias",
}  # fmt: skip


def sizes(hidden: int, intermediate: int, layers: int, heads: int, value_heads: int) -> dict[str, Any]:
    return {
        "vocab_size": 248320, "hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": heads // 4, "head_dim": 256,
        "linear_num_value_heads": value_heads, "tie_word_embeddings": hidden < 4096,
    }  # fmt: skip


# For each of FastFlowLM's builds, the model's sizes and the shapes of its `lm_head`, `ssm_out_proj` and `down_proj`.
PUBLISHED = {
    "0.8B": (sizes(1024, 3584, 24, 8, 16), [[7760, 4, Q8_0], [32, 8, Q8_0], [32, 14, Q4_1]]),
    "2B": (sizes(2048, 6144, 24, 8, 16), [[7760, 8, Q8_0], [64, 8, Q8_0], [64, 24, Q4_1]]),
    "4B": (sizes(2560, 9216, 32, 16, 32), [[7760, 10, Q8_0], [80, 16, Q8_0], [80, 36, Q4_1]]),
    "9B": (sizes(4096, 12288, 32, 16, 32), [[7760, 16, Q8_0], [128, 16, Q8_0], [128, 48, Q4_1]]),
}


def code_index(p: int) -> numpy.ndarray:
    return ROW // p * 256 * p + COLUMN * p + ROW % p


def to_bf16(values: numpy.ndarray) -> numpy.ndarray:
    return torch.tensor(values).float().contiguous().bfloat16().view(torch.uint8).numpy()


def from_bf16(data: numpy.ndarray) -> numpy.ndarray:
    return (data.copy().view(numpy.uint16).astype(numpy.uint32) << 16).view(numpy.float32)


def by_tile(matrix: numpy.ndarray, width: int) -> numpy.ndarray:
    return matrix.reshape(len(matrix) // 32, 32, -1, width).swapaxes(1, 2)


def pack(blocks: numpy.ndarray, size: int, p: int) -> numpy.ndarray:
    """Tiles from GGUF's blocks, given as [rows, blocks, bytes]."""
    factors = blocks[..., : 2 if size == Q8_0 else 4].copy().view(numpy.float16)
    codes = blocks[..., 2:] if size == Q8_0 else numpy.concatenate([blocks[..., 4:] & 15, blocks[..., 4:] >> 4], -1)
    codes = by_tile(codes, 256)
    ordered = numpy.zeros((*codes.shape[:2], 8192), numpy.uint8)
    ordered[..., code_index(p)] = codes
    scales = [by_tile(factor, 8).swapaxes(2, 3).reshape(*codes.shape[:2], 256) for factor in factors.transpose(2, 0, 1)]
    packed = ordered if size == Q8_0 else ordered[..., ::2] | ordered[..., 1::2] << 4
    return numpy.concatenate([*map(to_bf16, scales), packed], -1)


def quantize(matrix: torch.Tensor, size: int, p: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(matrix.float(), (0, -matrix.shape[1] % 256, 0, -len(matrix) % 32)).numpy()
    blocks = gguf.quantize(padded, TYPES[size]).reshape(len(padded), padded.shape[1] // 32, -1)
    return torch.from_numpy(pack(blocks, size, p)).view(torch.int8)


def decode(tensor: torch.Tensor, p: int) -> torch.Tensor:
    tiles = tensor.view(torch.uint8).numpy()
    size = tiles.shape[-1]
    if size == Q8_0:
        values = from_bf16(tiles[..., :512])[..., SCALE] * tiles[..., 512:].view(numpy.int8)[..., code_index(p)]
    else:
        codes = tiles[..., 1024 if size == Q4_1 else 512 :][..., code_index(p) // 2] >> 4 * (code_index(p) % 2) & 15
        if size == Q4_1:
            scales, offsets = (from_bf16(tiles[..., at : at + 512])[..., SCALE] for at in (0, 512))
            codes = codes if offsets.any() else (codes ^ 8) - 8
        else:
            scales = from_bf16(tiles[..., 4608:4672])[..., ROW] * tiles[..., :256][..., SCALE]
            offsets = from_bf16(tiles[..., 4672:])[..., ROW] * tiles[..., 256:512][..., SCALE]
        values = scales * codes.astype(numpy.float32) + offsets
    return torch.from_numpy(values.swapaxes(1, 2).reshape(32 * len(tiles), -1))


def stored_name(name: str) -> str:
    for old, new in NAMES.items():
        name = name.replace(old, new)
    return name


def rearranged(checkpoint: Tensors, heads: int) -> Tensors:
    """A Qwen3.5 checkpoint's language model with Q4NX's names, shapes and values, still in floats."""
    tensors = {}
    for name, tensor in checkpoint.items():
        if name.startswith("mtp.") or "visual." in name:
            continue
        name, tensor = stored_name(name), tensor.float()
        if name.endswith("ssm_a"):
            tensor = -tensor.exp()
        elif "conv1d" in name:
            tensor = tensor[:, 0].T
        elif "norm" in name and "ssm_norm" not in name:
            tensor = tensor + 1
        elif ".q_proj" in name:
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(0, 1).flatten(0, 2)
        elif "alpha" in name or "beta" in name:
            tensors[name.replace("weight", "bf16.weight")] = tensor
            tensor = tensor[torch.arange(max(32, len(tensor))) % len(tensor)]
        tensors[name] = tensor.contiguous()
    return {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors


def stored(name: str, tensor: torch.Tensor, p: int) -> torch.Tensor:
    """One of `rearranged` as the published builds store it."""
    if name.endswith(("_proj.weight", "lm_head.weight")):
        return quantize(tensor, Q8_0 if "ssm_" in name or "lm_head" in name else Q4_1, p)
    return tensor if name.endswith(("ssm_a", "ssm_dt.bias")) else tensor.bfloat16()


def write(folder: Path, tensors: Tensors, beside: Path) -> Path:
    """A Q4NX folder with the settings of the checkpoint `beside`."""
    shutil.copytree(beside, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    save_file(tensors, folder / "model.q4nx")
    return folder


def write_sparse(folder: Path, config: dict[str, Any]) -> None:
    """The model of a config.json with zeros for weights, which take no room."""
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    header, end = {}, 0
    for name, tensor in model.named_parameters():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def check_plan(folder: Path, build: str) -> None:
    """Checks what `convert` would make of a model against what is known of the published build."""
    done = harness.run("convert", "--model", folder, "--format", "q4nx", "--dry-run", "--json")
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    shapes = {tensor["name"].removeprefix("model.layers.0."): tensor["shape"] for tensor in plan["tensors"]}
    found = [shapes[f"{name}.weight"] for name in ("lm_head", "linear_attn.ssm_out_proj", "mlp.down_proj")]
    assert found == PUBLISHED[build][1]
    assert shapes["mlp.up_proj.weight"][-1] == (Q8_0 if build == "0.8B" else Q4_1)
    if build == "9B":
        size = next(file["bytes"] for file in plan["files"] if file["name"] == "model.q4nx")
        assert (len(shapes), sum(tensor["to"] == "q8_0" for tensor in plan["tensors"]), size) == (
            475,
            73,
            7_632_668_880,
        )
