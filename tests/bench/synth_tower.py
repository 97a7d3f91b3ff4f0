#!/usr/bin/env python3
"""Give a checkpoint of synth_checkpoint.py a random vision tower in the shape of Qwen3.6-35B-A3B's.

    synth_tower.py CHECKPOINT OUT_DIR

The text model's files are linked, and its last token becomes the one that images are made of.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

DEPTH, WIDTH, MLP, HEADS, PATCH, POSITIONS = 27, 1152, 4304, 16, 16, 2304
SHARD, PLACEHOLDER = "model-tower.safetensors", "<|image_pad|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|image_pad|>' }} {% endfor %}{% endif %}{% endfor %}"
)


def tower(out_width: int) -> dict[str, torch.Tensor]:
    matrices: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (WIDTH, 3, 2, PATCH, PATCH),
        "merger.linear_fc1": (4 * WIDTH, 4 * WIDTH),
        "merger.linear_fc2": (out_width, 4 * WIDTH),
    }
    block = {
        "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH),
        "mlp.linear_fc1": (MLP, WIDTH),
        "mlp.linear_fc2": (WIDTH, MLP),
    }
    matrices |= {f"blocks.{layer}.{name}": shape for layer in range(DEPTH) for name, shape in block.items()}
    norms = ["merger.norm", *(f"blocks.{layer}.norm{number}" for layer in range(DEPTH) for number in (1, 2))]
    weights = {name: torch.randn(shape) * 0.02 for name, shape in matrices.items()}
    weights |= {name: torch.ones(WIDTH) for name in norms}
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    tensors |= {f"{name}.bias": torch.zeros(len(weight)) for name, weight in weights.items()}
    tensors["pos_embed.weight"] = torch.randn(POSITIONS, WIDTH)
    return {f"model.visual.{name}": tensor.bfloat16() for name, tensor in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    for file in args.checkpoint.glob("*.safetensors"):
        (args.out / file.name).symlink_to(file.resolve())
    files = {file.name: json.loads(file.read_text()) for file in args.checkpoint.glob("*.json")}

    torch.manual_seed(0)
    out_width = files["config.json"]["text_config"]["hidden_size"]
    tensors = tower(out_width)
    save_file(tensors, args.out / SHARD, {"format": "pt"})
    files["model.safetensors.index.json"]["weight_map"] |= dict.fromkeys(tensors, SHARD)
    files["config.json"]["vision_config"] = {
        "depth": DEPTH, "hidden_size": WIDTH, "intermediate_size": MLP, "num_heads": HEADS, "patch_size": PATCH,
        "num_position_embeddings": POSITIONS, "out_hidden_size": out_width, "deepstack_visual_indexes": [],
    }  # fmt: skip
    files["preprocessor_config.json"] = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

    vocab = files["tokenizer.json"]["model"]["vocab"]
    vocab[PLACEHOLDER] = vocab.pop(max(vocab, key=vocab.get))
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    files["tokenizer.json"]["added_tokens"].append({"id": vocab[PLACEHOLDER], "content": PLACEHOLDER} | switches)
    files["tokenizer_config.json"]["chat_template"] = CHAT_TEMPLATE
    for name, content in files.items():
        (args.out / name).write_text(json.dumps(content))


if __name__ == "__main__":
    main()
