#!/usr/bin/env python3
"""Record what transformers computes in float32, for check_golden.py to hold a server against.

    make_golden.py MODEL OUT.json PROMPT...

A PROMPT is a text file, or a number of random token ids, which suits random weights. The file also
records how far transformers' own bfloat16 run lands from float32: the noise an engine is allowed.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

GREEDY_TOKENS = 24
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name: str, dtype: torch.dtype) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):
        return load_synthetic(Path(name), config.get_text_config(), dtype)
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)


def load_synthetic(folder: Path, config: PretrainedConfig, dtype: torch.dtype) -> torch.nn.Module:
    """Dequantize synth_checkpoint.py's output here: transformers 5.16 fails on it when asked to."""
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    weights: dict[str, torch.Tensor] = {}
    for shard in folder.glob("*.safetensors"):
        weights |= {k.replace("language_model.", ""): v for k, v in load_file(shard, device=DEVICE).items()}

    def read(key: str) -> torch.Tensor:
        scale = weights.get(f"{key}_scale_inv")
        if scale is None:
            return weights[key]
        return weights[key].float() * scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)

    for key, parameter in model.named_parameters():
        experts, _, leaf = key.rpartition(".")
        if experts.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for e, matrix in enumerate(parameter):
                matrix.copy_(torch.cat([read(f"{experts}.{e}.{part}.weight") for part in parts]))
        else:
            parameter.copy_(read(key))
    return model


def logprobs(model: torch.nn.Module, ids: list[int]) -> torch.Tensor:
    return model(torch.tensor([ids], device=DEVICE), use_cache=False).logits[0].float().log_softmax(-1)


def score(model: torch.nn.Module, ids: list[int]) -> list[float]:
    """The log-probability of each token after the first."""
    return [round(x, 4) for x in logprobs(model, ids)[range(len(ids) - 1), ids[1:]].tolist()]


def record(model: torch.nn.Module, prompt: list[int]) -> dict[str, Any]:
    ids, margins = list(prompt), []
    for _ in range(GREEDY_TOKENS):
        best = logprobs(model, ids)[-1].topk(2)
        ids.append(best.indices[0].item())
        margins.append(round((best.values[0] - best.values[1]).item(), 4))
    return {"prompt": prompt, "greedy": ids[len(prompt) :], "margins": margins, "logprobs": score(model, ids)}


def main() -> None:
    torch.set_grad_enabled(False)
    name, out, *texts = sys.argv[1:]
    model = load(name, torch.float32)
    if not texts[0].isdigit():
        tokenizer = AutoTokenizer.from_pretrained(name)
        prompts = [tokenizer.encode(Path(text).read_text(), add_special_tokens=False) for text in texts]
    else:
        seeded = torch.Generator().manual_seed(1)
        vocab = model.get_input_embeddings().num_embeddings
        prompts = [torch.randint(2, vocab, (int(n),), generator=seeded).tolist() for n in texts]
    cases = [record(model, prompt) for prompt in prompts]
    del model
    model = load(name, torch.bfloat16)
    errors = [
        abs(a - b) for c in cases for a, b in zip(score(model, c["prompt"] + c["greedy"]), c["logprobs"], strict=True)
    ]
    noise = round(sum(errors) / len(errors), 4)
    Path(out).write_text(json.dumps({"model": Path(name).name, "bfloat16_mean_error": noise, "cases": cases}))
    print(f"{out}: {len(errors)} tokens, bfloat16 mean error {noise}, largest {max(errors):.3f}")


if __name__ == "__main__":
    main()
