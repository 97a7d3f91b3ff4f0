"""Very small GGUF models, written with the gguf package."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

WIDTH = 16
LETTERS = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.scores": [0.0, 0.0]}


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewritten(source: Path, path: Path, change: Callable[[str, np.ndarray], dict[str, np.ndarray]]) -> Path:
    """A copy of a file in which each tensor gives way to those that `change` makes of its name and its stored rows."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        for name, rows in change(tensor.name, tensor.data).items():
            writer.add_tensor(name, np.ascontiguousarray(rows), raw_dtype=tensor.tensor_type)
    finish(writer)
    return path


def tiny(path: Path, metadata: dict[str, Any] = LETTERS, extra: tuple[str, ...] = (), per_shard: int = 0) -> Path:
    """A random model of one layer, a Llama or as `metadata` says, and last some `extra` vectors of ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = dict(metadata)
    architecture = metadata.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
    settings = {
        "block_count": 1, "context_length": 4096, "embedding_length": WIDTH, "feed_forward_length": WIDTH,
        "attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-6,
    }  # fmt: skip
    routed = architecture.endswith("moe")
    settings |= {"expert_count": 1, "expert_used_count": 1} if routed else {}
    for key, value in ({f"{architecture}.{key}": value for key, value in settings.items()} | metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices = [f"attn_{name}" for name in ("q", "k", "v", "output")]
    matrices += [f"ffn_{name}{'_exps' * routed}" for name in ("gate", "up", "down")]
    shapes = dict.fromkeys(("output_norm.weight", "blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"), (WIDTH,))
    shapes |= {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes["token_embd.weight"] = (len(metadata["tokenizer.ggml.tokens"]), WIDTH)
    shapes |= {"blk.0.ffn_gate_inp.weight": (1, WIDTH)} if routed else {}
    seeded = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, seeded.standard_normal(shape, np.float32) / 2)
    for name in extra:
        writer.add_tensor(name, np.ones(WIDTH // 2, np.float32))
    finish(writer)
    return path
