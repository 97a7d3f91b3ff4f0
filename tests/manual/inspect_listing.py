#!/usr/bin/env python3
"""Have `spillway inspect` read a full-size checkpoint of which only the config and a listing of tensors are at hand.

    PYTHONPATH=tests/support inspect_listing.py CONFIG LISTING [INSPECT_FLAGS...]
    PYTHONPATH=tests/support inspect_listing.py FOLDER

The second form takes each NAME.json of a supported family, with NAME.tensors.txt or else the tensors that transformers
gives it, unquantized. It fails unless the parameters are as many as transformers counts.

A line of the listing has a name, a dtype and a shape, as in `model.layers.{0-3}.mlp.{gate,up}_proj.weight BF16 [8, 4]`.
`{2-42/2}` has a step. Matrices and large grids of scales are holes in a sparse file, and all else is ones.
$SPILLWAY_BIN names the binary.
"""

import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

import checkpoints

BINARY = os.environ.get("SPILLWAY_BIN", str(Path(__file__).resolve().parents[2] / "target/release/spillway"))
ONES = {"F32": struct.pack("<f", 1), "BF16": b"\x80\x3f", "F16": struct.pack("<e", 1), "F8_E4M3": b"\x38", "U8": b"\1"}
ONES |= {"I32": struct.pack("<i", 1), "I64": struct.pack("<q", 1)}
MAX_SCALES = 1 << 16


def expand(pattern: str) -> Iterator[str]:
    if not (group := re.search(r"\{(.*?)\}", pattern)):
        yield pattern
        return
    for part in group[1].split(","):
        span = re.fullmatch(r"(\d+)-(\d+)(?:/(\d+))?", part)
        for word in map(str, range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))) if span else [part]:
            yield from expand(pattern[: group.start()] + word + pattern[group.end() :])


def write_weights(listing: str, path: Path) -> None:
    header, filled, end = {}, [], 0
    for pattern, dtype, sizes in re.findall(r"^([^#\s]\S*)\s+(\w+)\s+(\[.*\])", listing, re.MULTILINE):
        shape = json.loads(sizes)
        for name in expand(pattern):
            start, end = end, end + math.prod(shape) * len(ONES[dtype])
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            # The scales of 4-bit groups are not read, and would take tens of gigabytes.
            if len(shape) < 2 or ("scale" in name and math.prod(shape) <= MAX_SCALES):
                filled.append((start, ONES[dtype], math.prod(shape)))
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        base = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(base + end)
        for start, one, count in filled:
            file.seek(base + start)
            file.write(one * count)


def inspect(config: str, listing: str, *flags: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(config)
        Tokenizer(models.WordLevel({"<unk>": 0}, unk_token="<unk>")).save(str(folder / "tokenizer.json"))
        write_weights(listing, folder / "model.safetensors")
        return subprocess.run([BINARY, "inspect", name, *flags], stdout=subprocess.PIPE, text=True, check=False)


def counts_agree(path: Path, config: dict[str, Any]) -> bool:
    auto = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    # transformers knows Kimi-K2 only by the name of the architecture that it has.
    known = plain | {"model_type": "deepseek_v3"} if plain["model_type"] == "kimi_k2" else plain
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(**known))
    stored = {name: it for name, it in model.state_dict().items() if name not in model.all_tied_weights_keys}
    wanted = sum(tensor.numel() for name, tensor in stored.items() if not re.search("vision|visual|_projector", name))
    if (listing := path.with_suffix(".tensors.txt")).exists():
        done = inspect(path.read_text(), listing.read_text(), "--json")
    else:
        lines = (f"{name} {'BF16' if it.is_floating_point() else 'I64'} {[*it.shape]}" for name, it in stored.items())
        done = inspect(json.dumps(plain), "\n".join(lines), "--json")
    tensors = [] if done.returncode else json.loads(done.stdout)["tensors"]
    found = sum(kind["parameters"] for kind in tensors if kind["class"] != "draft head")
    print(f"{path.stem:40} {found:17,} {wanted:17,}", flush=True)
    # Gemma's scalars are not counted, and Muse-Glimmer's norms without weights are.
    return math.isclose(found, wanted, rel_tol=1e-5)


def main() -> None:
    if len(sys.argv) == 2 and Path(sys.argv[1]).is_dir():
        configs = {path: json.loads(path.read_text()) for path in sorted(Path(sys.argv[1]).glob("*.json"))}
        families = {case.config["model_type"] for case in checkpoints.CASES.values()} | {"kimi_k2"}
        results = [counts_agree(path, it) for path, it in configs.items() if it.get("model_type") in families]
        sys.exit(not (results and all(results)))
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    config, listing, *flags = sys.argv[1:]
    done = inspect(Path(config).read_text(), Path(listing).read_text(), *flags)
    print(done.stdout, end="")
    sys.exit(done.returncode)


if __name__ == "__main__":
    main()
