#!/usr/bin/env python3
"""What an FP8 KV cache costs in accuracy: scores a text with and without it.

kv_cache_error.py MODEL TEXT... [--tokens 8192] [--flags '--device cuda:0']
"""

import argparse
import json
import math
import shlex
import sys
from pathlib import Path
from statistics import mean
from typing import Any
from urllib.request import Request, urlopen

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from harness import serve


def score(args: argparse.Namespace, dtype: str) -> Any:
    flags = ["--kv-cache-dtype", dtype, "--num-tokens", args.tokens + 64, *shlex.split(args.flags)]
    with serve(*flags, model=args.model) as server:
        text = "\n".join(path.read_text(encoding="utf-8") for path in args.text)
        tokens = server.post("/tokenize", {"prompt": text}).json()["tokens"][: args.tokens]
        body = json.dumps({"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 1}).encode()
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        with urlopen(Request(url, body, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)["choices"][0]["logprobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--flags", default="--device cpu")
    args = parser.parse_args()
    runs = [score(args, dtype) for dtype in ("auto", "fp8")]
    for name, part in (("all", slice(1, None)), ("the last 1,024", slice(-1024, None))):
        exact, rounded = (run["token_logprobs"][part] for run in runs)
        likeliest = [[max(top, key=top.get) for top in run["top_logprobs"][part]] for run in runs]
        print(
            f"{name}: {len(exact)} tokens, perplexity {math.exp(-mean(exact)):.3f} to {math.exp(-mean(rounded)):.3f},",
            f"mean difference {mean(abs(a - b) for a, b in zip(exact, rounded, strict=True)):.4f},",
            f"same likeliest token {mean(a == b for a, b in zip(*likeliest, strict=True)):.1%}",
        )


if __name__ == "__main__":
    main()
