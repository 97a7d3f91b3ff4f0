#!/usr/bin/env python3
"""Measure any OpenAI-compatible server on loopback that serves synth_checkpoint.py's model.

    serve_bench.py PORT CASE...      CASE is PROMPT_TOKENS:OUTPUT_TOKENS:CONCURRENCY, as in 512:256:1

Each case runs once to warm up and then `--rounds` times, on fresh random prompts (no prefix reuse),
at temperature 1, and prints one JSON line of medians. A reply more than one token off the length
asked for fails the run (some servers return one fewer).
  decode_tok_s   per request: (output tokens - 1) / (time of last token - time of first)
  total_tok_s    all output tokens of the round / the round's wall time
  first_token_ms time to first token (TTFT)
  prefill_tok_s  prompt tokens / TTFT (meaningful at concurrency 1)

With `--prefix N`, all prompts start with the same N further tokens, which a request before the case has sent.
"""

import argparse
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=240)


def complete(port: int, settings: dict[str, Any], prompt: str, output_tokens: int) -> tuple[float, float, int]:
    """Seconds from sending the request to its first and to its last token, and the token count."""
    body = {
        "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True,
        "temperature": 1.0, "top_p": 1.0, "stream": True, "stream_options": {"include_usage": True},
    } | settings  # fmt: skip
    connection = connect(port)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise SystemExit(f"HTTP {response.status}: {response.read()[:300]!r}")
    arrivals: list[float] = []
    usage: dict[str, int] = {}
    for line in response:
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            usage = event.get("usage") or usage
            if any(choice.get("text") for choice in event.get("choices", [])):
                arrivals.append(time.perf_counter() - start)
    if abs(usage.get("completion_tokens", 0) - output_tokens) > 1 or not arrivals:
        raise SystemExit(f"asked for {output_tokens} tokens, got {len(arrivals)} events and usage {usage}")
    return arrivals[0], arrivals[-1], usage["completion_tokens"]


def noise(vocabulary: int, tokens: int) -> str:
    return " ".join(f"t{random.randrange(2, vocabulary)}" for _ in range(tokens))


def run_round(port: int, settings: dict[str, Any], vocabulary: int, case: str, prefix: str) -> dict[str, float]:
    prompt_tokens, output_tokens, clients = (int(size) for size in case.split(":"))
    prompts = [f"{prefix} {noise(vocabulary, prompt_tokens)}".strip() for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = list(pool.map(lambda prompt: complete(port, settings, prompt, output_tokens), prompts))
    wall = time.perf_counter() - start
    ttft = median(first for first, _, _ in times)
    return {
        "decode_tok_s": median((count - 1) / max(last - first, 1e-9) for first, last, count in times),
        "total_tok_s": sum(count for _, _, count in times) / wall,
        "first_token_ms": 1000 * ttft,
        "prefill_tok_s": prompt_tokens / ttft,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=248000, help="151936 for the qwen3-30b-a3b shape")
    parser.add_argument("--prefix", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help="more fields for every request, as JSON")
    args = parser.parse_args()
    connection = connect(args.port)
    connection.request("GET", "/v1/models")
    settings = {"model": json.load(connection.getresponse())["data"][0]["id"]} | args.settings
    for case in args.cases:
        if prefix := noise(args.vocabulary, args.prefix):
            complete(args.port, settings, prefix, 1)
        rounds = [run_round(args.port, settings, args.vocabulary, case, prefix) for _ in range(args.rounds + 1)][1:]
        medians = {key: round(median(r[key] for r in rounds), 1) for key in rounds[0]}
        print(json.dumps({"case": case, **medians}), flush=True)


if __name__ == "__main__":
    main()
