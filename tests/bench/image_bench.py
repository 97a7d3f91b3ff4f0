#!/usr/bin/env python3
"""Time the first token after an image, and after as many tokens of text, on a server of synth_tower.py's checkpoint.

    image_bench.py [--url URL] [--size 1920x1080] [--repeats N]

Each image and each text is new, so that nothing is cached. The first round warms up.
"""

import argparse
import base64
import io
import json
import random
import time
from statistics import median
from typing import Any
from urllib.request import Request, urlopen

from PIL import Image


def first_token(url: str, content: Any) -> tuple[float, int]:
    """Milliseconds, and the prompt's tokens."""
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()
    began = time.perf_counter()
    with urlopen(Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})) as reply:
        tokens = json.load(reply)["usage"]["prompt_tokens"]
    return (time.perf_counter() - began) * 1000, tokens


def screenshot(width: int, height: int) -> str:
    """Squares of random colours, which pack about as well as a screen of text."""
    size, file = (width // 4, height // 4), io.BytesIO()
    squares = Image.frombytes("RGB", size, random.randbytes(3 * size[0] * size[1]))
    squares.resize((width, height), Image.Resampling.NEAREST).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:1919")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    width, height = map(int, args.size.split("x"))
    rounds = []
    for _ in range(args.repeats + 1):
        image, tokens = first_token(args.url, [{"type": "image_url", "image_url": {"url": screenshot(width, height)}}])
        text, _ = first_token(args.url, " ".join(f"t{random.randrange(2, 100_000)}" for _ in range(tokens)))
        rounds.append((image, text))
    image, text = map(median, zip(*rounds[1:], strict=True))
    print(f"{tokens} tokens: {image:.0f} ms as an image, {text:.0f} ms as text, {image - text:.0f} ms more")


if __name__ == "__main__":
    main()
