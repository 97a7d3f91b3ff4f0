#!/usr/bin/env python3
"""Have `spillway inspect` read a full-size checkpoint of which only the config and a listing of tensors are at hand.

    inspect_listing.py CONFIG LISTING [INSPECT_FLAGS...]

A line of the listing has a name, a dtype and a shape, as in `model.layers.{0-3}.mlp.{gate,up}_proj.weight BF16 [8, 4]`.
`{2-42/2}` has a step. Matrices are holes in a sparse file, and all else is ones. $SPILLWAY_BIN names the binary.
"""

import json
import math
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, models

BINARY = os.environ.get("SPILLWAY_BIN", str(Path(__file__).resolve().parents[2] / "target/release/spillway"))
ONES = {"F32": struct.pack("<f", 1), "BF16": b"\x80\x3f", "F16": struct.pack("<e", 1), "F8_E4M3": b"\x38", "U8": b"\1"}
ONES["I32"] = struct.pack("<i", 1)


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
            if len(shape) < 2 or "scale" in name:
                filled.append((start, ONES[dtype], math.prod(shape)))
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        base = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(base + end)
        for start, one, count in filled:
            file.seek(base + start)
            file.write(one * count)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    config, listing, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(config, folder / "config.json")
        Tokenizer(models.WordLevel({"<unk>": 0}, unk_token="<unk>")).save(str(folder / "tokenizer.json"))
        write_weights(Path(listing).read_text(), folder / "model.safetensors")
        sys.exit(subprocess.run([BINARY, "inspect", name, *flags], check=False).returncode)


if __name__ == "__main__":
    main()
