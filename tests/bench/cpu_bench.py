#!/usr/bin/env python3
"""Measure one stream on a Spillway server on loopback, in the way of `llama-bench -p 256 -n 64`.

Prints one JSON line of medians over `--rounds`, after one round to warm up. Prompts are fresh random token ids.
  prefill_tok_s  prompt tokens / time of a request for one token
  decode_tok_s   output tokens / the time that they add to a request with a one-token prompt

With `--llama-bench PROGRAM --gguf FILE`, each round also runs llama.cpp on that file, while the server is idle.
  llama_prefill_tok_s, llama_decode_tok_s  the same figures
  prefill_ratio, decode_ratio              Spillway's over llama.cpp's, within a round
"""

import argparse
import json
import random
import subprocess
import time
from contextlib import closing
from statistics import median

from serve_bench import connect


def complete(port: int, model: str, vocabulary: int, prompt_tokens: int, output_tokens: int) -> float:
    """Seconds from sending a request to reading its reply."""
    prompt = [random.randrange(vocabulary) for _ in range(prompt_tokens)]
    body = {"model": model, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}
    with closing(connect(port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
        seconds = time.perf_counter() - start
    if response.status != 200:
        raise SystemExit(f"HTTP {response.status}: {reply[:300]!r}")
    usage = json.loads(reply)["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (prompt_tokens, output_tokens):
        raise SystemExit(f"asked for {output_tokens} tokens after {prompt_tokens}, got usage {usage}")
    return seconds


def run_round(port: int, model: str, vocabulary: int, prompt_tokens: int, output_tokens: int) -> dict[str, float]:
    prefill = complete(port, model, vocabulary, prompt_tokens, 1)
    # The faster of two, since a delay here would be credited to decoding.
    ttft = min(complete(port, model, vocabulary, 1, 1) for _ in range(2))
    decode = complete(port, model, vocabulary, 1, 1 + output_tokens) - ttft
    return {"prefill_tok_s": prompt_tokens / prefill, "decode_tok_s": output_tokens / decode}


def run_llama(program: str, gguf: str, threads: int, prompt_tokens: int, output_tokens: int) -> dict[str, float]:
    flags = {"-m": gguf, "-t": threads, "-p": prompt_tokens, "-n": output_tokens, "-r": 1, "-o": "json"}
    command = [program, *(str(word) for flag in flags.items() for word in flag)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{program} ended with status {done.returncode}: {done.stderr[-300:]}")
    prefill, decode = json.loads(done.stdout)
    return {"llama_prefill_tok_s": prefill["avg_ts"], "llama_decode_tok_s": decode["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=49152, help="prompts use the ids below this")
    parser.add_argument("--llama-bench", metavar="PROGRAM")
    parser.add_argument("--gguf", metavar="FILE", help="the same model, for llama.cpp")
    parser.add_argument("--threads", type=int, default=2, help="llama.cpp's; give the server as many")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")
    with closing(connect(args.port)) as connection:
        connection.request("GET", "/v1/models")
        model = json.load(connection.getresponse())["data"][0]["id"]
    sizes = (args.prompt_tokens, args.output_tokens)
    run_round(args.port, model, args.vocabulary, *sizes)
    rounds = []
    for _ in range(args.rounds):
        figures = run_round(args.port, model, args.vocabulary, *sizes)
        if args.llama_bench:
            figures |= run_llama(args.llama_bench, args.gguf, args.threads, *sizes)
            for phase in ("prefill", "decode"):
                figures[f"{phase}_ratio"] = figures[f"{phase}_tok_s"] / figures[f"llama_{phase}_tok_s"]
        rounds.append(figures)
    print(json.dumps({key: round(median(r[key] for r in rounds), 2) for key in rounds[0]}))


if __name__ == "__main__":
    main()
