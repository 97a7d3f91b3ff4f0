#!/usr/bin/env python3
"""Times `/v1/embeddings` on running servers, by turns: Spillway's, llama.cpp's or any other.

tests/bench/embeddings.py http://127.0.0.1:1919 http://127.0.0.1:8080
"""

import json
import random
import statistics
import sys
import time
import urllib.request

WORDS = ["the", "river", "rose", "over", "night", "and", "water", "ran", "down", "old", "stone", "wall"]
# Inputs in a request, and words in each.
CASES = [(1, 10), (1, 200), (32, 10), (32, 200)]
ROUNDS = 9


def seconds(url: str, texts: list[str]) -> float:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        reply.read()
    return time.perf_counter() - start


if __name__ == "__main__":
    urls, chooser = sys.argv[1:], random.Random(0)
    for inputs, words in CASES:
        times: dict[str, list[float]] = {url: [] for url in urls}
        for _ in range(1 + ROUNDS):
            texts = [" ".join(chooser.choices(WORDS, k=words)) for _ in range(inputs)]
            for url in urls:
                times[url].append(seconds(url, texts))
        medians = (f"{url} {1000 * statistics.median(own[1:]):.1f} ms" for url, own in times.items())
        print(f"{inputs} x {words} words:", ", ".join(medians))
