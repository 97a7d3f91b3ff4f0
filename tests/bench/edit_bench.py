#!/usr/bin/env python3
"""Measure what prompt lookup gains on a copy-and-edit task, with a real chat model on loopback.

    edit_bench.py PORT_WITH_LOOKUP PORT_WITHOUT

Each round asks both servers in turn to rename a variable in a function, greedily. It prints one JSON line of medians:
decode tokens a second for each, their ratio within a round, and whether the replies were the same.
"""

import argparse
import json
import time
from contextlib import closing
from statistics import median

from serve_bench import connect

TASK = '''```python
def invoice(items, customer, discounts):
    """Adds up an order, less the customer's discount, plus tax and shipping."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        total += item.price * item.quantity
    if customer.group in discounts:
        total -= total * discounts[customer.group]
    if total < FREE_SHIPPING_FROM:
        total += shipping_cost(customer.address, weight_of(items))
    tax = round(total * tax_rate(customer.address), 2)
    return Invoice(customer=customer, lines=list(items), net=total, tax=tax)
```

Rewrite this function with every `total` replaced by `amount`. Reply with the whole function.'''


def edit(port: int) -> tuple[str, float]:
    """The reply, and its tokens a second from the first to the last."""
    body = {
        "messages": [{"role": "user", "content": TASK}], "temperature": 0, "max_tokens": 256,
        "stream": True, "stream_options": {"include_usage": True},
    }  # fmt: skip
    text, arrivals, tokens = "", [], 0
    with closing(connect(port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"HTTP {response.status}: {response.read()[:300]!r}")
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            if piece := "".join(choice["delta"].get("content") or "" for choice in event["choices"]):
                text += piece
                arrivals.append(time.perf_counter())
    if "total" in text or "amount" not in text:
        raise SystemExit(f"the model did not make the edit, and a mere copy would flatter lookup:\n{text}")
    return text, (tokens - 1) / (arrivals[-1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ports", type=int, nargs=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [[edit(port) for port in args.ports] for _ in range(args.rounds)]
    figures = {
        "lookup_tok_s": round(median(first[1] for first, _ in rounds), 1),
        "plain_tok_s": round(median(second[1] for _, second in rounds), 1),
        "ratio": round(median(first[1] / second[1] for first, second in rounds), 2),
        "same_text": len({text for replies in rounds for text, _ in replies}) == 1,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
