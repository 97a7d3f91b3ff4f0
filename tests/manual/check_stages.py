#!/usr/bin/env python3
"""Checks that Granite gives the same bits on two and three CPU stages as on one worker, and times the hop.

SPILLWAY_BIN=target/release/spillway .venv/bin/python tests/manual/check_stages.py granite hop
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import tiny
from harness import GRANITE, hub_folder, serve

TWO = ("--device", "cpu,cpu", "--pipeline-parallel-size", 2)
THREE = ("--device", "cpu,cpu,cpu", "--pipeline-parallel-size", 3, "--layer-split", "3,15,6")
CHAT = {
    "messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Italy's capital?"}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Paris", "Rome"]}}},
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 3,
}
ECHO = {"prompt": "The capital of France is", "echo": True, "logprobs": 3, "max_tokens": 8, "seed": 1}


def replies(*flags: object) -> list[Any]:
    common = ("--num-tokens", 4096, "--moe-cpu-threads", 1)
    with contextlib.redirect_stdout(io.StringIO()), serve(*common, *flags, model=hub_folder(GRANITE)) as server:
        asked = [("/v1/chat/completions", CHAT), ("/v1/completions", ECHO)]
        return [server.post(path, body).json()["choices"][0] for path, body in asked]


def granite() -> bool:
    wanted = replies()
    print(f"one worker: {wanted[0]['message']['content']}, and {wanted[1]['text']!r}")
    same = [replies(*flags) == wanted for flags in (TWO, THREE)]
    print(f"the same tokens and log-probabilities on two stages: {same[0]}; on three: {same[1]}")
    return all(same)


def ping_microseconds(model: Path, transport: str) -> int:
    with contextlib.redirect_stdout(io.StringIO()), serve(*TWO, "--stage-transport", transport, model=model) as server:
        (microseconds,) = re.findall(r"lap_microseconds=(\d+)", server.log())
    return int(microseconds)


def hop() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write(Path(folder))
        for transport in ("auto", "grpc"):
            print(
                f"{transport}: laps of two hops, in µs: {sorted(ping_microseconds(model, transport) for _ in range(5))}"
            )
    return True


def main() -> None:
    checks = {"granite": granite, "hop": hop}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    results = [checks[name]() for name in parser.parse_args().checks]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
