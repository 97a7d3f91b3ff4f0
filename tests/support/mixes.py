"""Records the types that llama.cpp's quantizer gives each tensor of some models, in tests/golden/mixes.json.

PYTHONPATH=tests/support python tests/support/mixes.py PATH/TO/llama-quantize
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf

import checkpoints
from checkpoints import ALIGNED, ALIGNED_EXPERTS, ALIGNED_HYBRID, Case, settings
from conversions import convert

GOLDEN = Path(__file__).parents[1] / "golden/mixes.json"
NAMES = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "MXFP4_MOE"]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
# Rows of 384 and of 128 are no whole K blocks.
CASES = {
    "dense": settings("llama", ALIGNED, num_hidden_layers=17, num_key_value_heads=1, intermediate_size=256),
    "eight experts": settings("qwen3_moe", ALIGNED, ALIGNED_EXPERTS, norm_topk_prob=True, tie_word_embeddings=True),
    "hybrid": settings(
        "qwen3_5_moe_text", ALIGNED_HYBRID, EXPERTS, num_hidden_layers=8, shared_expert_intermediate_size=384
    ),
}


def build(case: str, folder: Path) -> Path:
    checkpoints.build(Case(CASES[case]), folder)
    return folder


def by_module(types: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Each module's types in the order of the layers, but for F32 and for those that Spillway never quantizes."""
    modules: dict[str, list[str]] = {}
    for name, kind in sorted(types, key=lambda it: [int(number) for number in re.findall(r"\d+", it[0])]):
        if kind.lower() != "f32" and not re.search("ssm_alpha|ssm_beta", name):
            modules.setdefault(name.split(".")[-2], []).append(kind.lower())
    return {name: " ".join(kinds if len(set(kinds)) > 1 else kinds[:1]) for name, kinds in sorted(modules.items())}


def main(quantizer: str) -> None:
    records: dict[str, dict[str, object]] = {case: {} for case in CASES}
    for case, record in records.items():
        with tempfile.TemporaryDirectory() as scratch:
            plain, out = Path(scratch, "plain.gguf"), Path(scratch, "out.gguf")
            convert(build(case, Path(scratch, "source")), plain, "gguf-f32")
            for name in NAMES:
                subprocess.run([quantizer, plain, out, name, "1"], check=True, capture_output=True)
                reader = gguf.GGUFReader(out)
                types = by_module((tensor.name, tensor.tensor_type.name) for tensor in reader.tensors)
                record[name] = {"file_type": reader.fields["general.file_type"].contents(), "types": types}
    GOLDEN.write_text(json.dumps(records))


if __name__ == "__main__":
    main(sys.argv[1])
