#!/usr/bin/env python3
"""Write a few bf16 layers of any architecture, at transformers' default sizes, which are those of a published model.

    synth_transformers.py OUT_DIR MODEL_TYPE [--layers N]

The weights are transformers' initial ones, and the tokenizer is synth_checkpoint.py's.
"""

import argparse
from pathlib import Path

import torch
import transformers

from synth_checkpoint import write_tokenizer
from synth_quantize import DEVICE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("model_type")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    config = transformers.AutoConfig.for_model(args.model_type, num_hidden_layers=args.layers)
    if args.model_type == "glm4_moe":
        config.head_dim = 128  # As published. It has no default.
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.out)
    write_tokenizer(args.out, config.vocab_size)


if __name__ == "__main__":
    main()
