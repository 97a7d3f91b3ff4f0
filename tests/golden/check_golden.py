#!/usr/bin/env python3
"""Hold a server on loopback against a file from make_golden.py.

    check_golden.py PORT GOLDEN.json [ALLOWED_MEAN_ERROR] [--streams N]

Prefill is checked through `echo` with `logprobs`, decode through greedy generation with
`return_token_ids`. Each passes when its mean log-probability error is within twice that of
transformers' own bfloat16 run. Greedy output may leave the reference only at a near tie.
`--streams` sends that many requests at once, to reach the batched kernels.
"""

import argparse
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from typing import Any

Json = dict[str, Any]


def call(port: str, path: str, body: Json | None = None) -> Json:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        reply: Json = json.load(response)
    return reply


def check_case(port: str, common: Json, case: Json, near_tie: float) -> tuple[list[float], list[float], bool]:
    """Errors in prefill, errors in decode, and whether greedy output left the reference without a near tie."""
    prompt, greedy, expected = case["prompt"], case["greedy"], case["logprobs"]
    body = {"prompt": prompt, "max_tokens": len(greedy), "ignore_eos": True, "return_token_ids": True}
    reply = call(port, "/v1/completions", common | body)["choices"][0]
    decode, wrong_turn = [], False
    for i, (token, logprob) in enumerate(zip(reply["token_ids"], reply["logprobs"]["token_logprobs"], strict=True)):
        if token != greedy[i]:
            wrong_turn = case["margins"][i] > near_tie
            break
        decode.append(abs(logprob - expected[len(prompt) - 1 + i]))
    body = {"prompt": prompt + greedy, "max_tokens": 1, "echo": True}
    echoed = call(port, "/v1/completions", common | body)["choices"][0]["logprobs"]["token_logprobs"]
    return [abs(a - b) for a, b in zip(echoed[1 : len(expected) + 1], expected, strict=True)], decode, wrong_turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("port")
    parser.add_argument("golden", type=Path)
    parser.add_argument("allowed", type=float, nargs="?")
    parser.add_argument("--streams", type=int, default=1)
    args = parser.parse_args()
    golden = json.loads(args.golden.read_text())
    allowed = args.allowed or 2 * golden["bfloat16_mean_error"]
    common = {"model": call(args.port, "/v1/models")["data"][0]["id"], "temperature": 0, "logprobs": 1}
    cases = islice(cycle(golden["cases"]), max(args.streams, len(golden["cases"])))
    with ThreadPoolExecutor(args.streams) as pool:
        results = list(pool.map(lambda case: check_case(args.port, common, case, 5 * allowed), cases))
    prefill = mean(error for errors, _, _ in results for error in errors)
    decoded = [error for _, errors, _ in results for error in errors]
    decode = mean(decoded) if decoded else float("inf")
    wrong_turns = sum(wrong for _, _, wrong in results)
    print(
        f"{golden['model']}: mean error {prefill:.4f} in prefill, {decode:.4f} in decode over {len(decoded)} tokens "
        f"(allowed {allowed:.4f}); {wrong_turns} greedy choices wrong beyond a near tie"
    )
    sys.exit(not (prefill <= allowed and decode <= allowed and wrong_turns == 0))


if __name__ == "__main__":
    main()
