#!/usr/bin/env python3
"""Write a random draft head for synth_checkpoint.py's Qwen3.6, to be served with `--draft-model`.

    synth_head.py CHECKPOINT OUT.safetensors

Its layer is a copy of the model's first attention layer. It costs what the real head costs, but it predicts nothing,
so it measures the price of drafts and never their acceptance. Some are accepted all the same: count steps, not tokens.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

LAYER = "model.language_model.layers.3."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    hidden = json.loads((args.checkpoint / "config.json").read_text())["text_config"]["hidden_size"]
    torch.manual_seed(0)
    tensors = {"mtp.fc.weight": (torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5).bfloat16()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(hidden, dtype=torch.bfloat16)
    for file in args.checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            names = [name for name in stored.keys() if name.startswith(LAYER)]  # noqa: SIM118
            tensors |= {name.replace(LAYER, "mtp.layers.0."): stored.get_tensor(name) for name in names}
    save_file(tensors, args.out)


if __name__ == "__main__":
    main()
