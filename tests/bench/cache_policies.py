#!/usr/bin/env python3
"""Compare expert cache policies on a real model's routing of real text.

Runs Granite 3.1 1B-A400M in transformers, one teacher-forced pass for each text, and replays the experts it
chose, token by token and layer by layer, through one cache that all layers share. On Debian 12, with vim-runtime:

    cache_policies.py /usr/share/common-licenses/GPL-3 /usr/lib/python3.11/heapq.py \\
        /usr/share/vim/vim90/tutor/tutor.de.utf-8 /usr/include/stdio.h /usr/share/vim/vim90/tutor/tutor.ja.utf-8

The cache starts full and is kept from one text to the next. No policy evicts an expert of the layer in progress.
Granite uses a quarter of its experts for each token; --top-k 1 replays only its first choices, which is as sparse
as a model that takes 8 of 256.
"""

import argparse
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ADMITTED_SHARES = (1.0, 0.4)


@dataclass
class Trace:
    """One row for each layer of each token, of expert ids that are unique across layers, strongest first."""

    layers: int
    experts: int
    chosen: list[list[int]]
    # What this layer's router chooses from the previous layer's router input. Empty for the first layer.
    predicted: list[list[int]]


def record(texts: list[Path], skip: int, length: int) -> np.ndarray:
    """Each router's ranking of its experts, as [real or predicted, token, layer, rank]."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    inputs: list[Any] = []
    for layer in model.layers:
        layer.post_attention_layernorm.register_forward_hook(lambda _, __, normed: inputs.append(normed[0]))

    def ranking(layer: Any, normed: Any) -> Any:
        return (normed @ layer.block_sparse_moe.router.weight.T).argsort(dim=-1, descending=True)

    rankings = []
    with torch.inference_mode():
        for text in texts:
            ids = tokenizer(text.read_text(encoding="utf-8")).input_ids[skip : skip + length]
            if not ids:
                raise SystemExit(f"{text} has no more than {skip} tokens")
            inputs.clear()
            model(torch.tensor([ids]), use_cache=False)
            real = [ranking(layer, inputs[i]) for i, layer in enumerate(model.layers)]
            early = [ranking(layer, inputs[max(i - 1, 0)]) for i, layer in enumerate(model.layers)]
            rankings.append(torch.stack([torch.stack(real, dim=1), torch.stack(early, dim=1)]))
    return torch.cat(rankings, dim=1).to(torch.int16).numpy()


def to_trace(rankings: np.ndarray, top_k: int) -> Trace:
    _, _, layers, per_layer = rankings.shape
    ids = rankings[..., :top_k] + per_layer * np.arange(layers)[:, None]
    chosen, predicted = ids.reshape(2, -1, top_k).tolist()
    return Trace(layers, layers * per_layer, chosen, [row if i % layers else [] for i, row in enumerate(predicted)])


class Policy(Protocol):
    def step(self, used: list[int], admitted: list[int]) -> list[int]:
        """Notes a layer's experts, takes in `admitted`, which are among its misses, and returns the victims."""


class Lru:
    def __init__(self, _: Trace, cached: list[int]) -> None:
        self.order = OrderedDict.fromkeys(cached)

    def step(self, used: list[int], admitted: list[int]) -> list[int]:
        for expert in used:
            if expert in self.order:
                self.order.move_to_end(expert)
        victims = [self.order.popitem(last=False)[0] for _ in admitted]
        self.order.update(dict.fromkeys(admitted))
        return victims


class Clock:
    """A hand goes round the slots, cooling each, and evicts the first that is cold."""

    def __init__(self, _: Trace, cached: list[int], max_heat: int, new_heat: int) -> None:
        self.owners, self.heat, self.hand = list(cached), dict.fromkeys(cached, 0), 0
        self.max_heat, self.new_heat = max_heat, new_heat

    def step(self, used: list[int], admitted: list[int]) -> list[int]:
        owners, heat, hand = self.owners, self.heat, self.hand
        for expert in used:
            if heat.get(expert, self.max_heat) < self.max_heat:
                heat[expert] += 1
        victims: list[int] = []
        while len(victims) < len(admitted):
            owner = owners[hand]
            if owner in used:
                pass
            elif heat[owner]:
                heat[owner] -= 1
            else:
                del heat[owner]
                owners[hand] = admitted[len(victims)]
                heat[owners[hand]] = self.new_heat
                victims.append(owner)
            hand = (hand + 1) % len(owners)
        self.hand = hand
        return victims


class Ranked:
    """Evicts the cached experts with the lowest scores. Subclasses keep `score` for every expert, cached or not."""

    def __init__(self, trace: Trace, cached: list[int]) -> None:
        self.score = np.zeros(trace.experts)
        self.barred = np.full(trace.experts, np.inf)
        self.barred[cached] = 0

    def replace(self, used: list[int], admitted: list[int]) -> list[int]:
        if not admitted:
            return []
        cost = self.score + self.barred
        cost[used] = np.inf
        victims = []
        for expert in admitted:
            victim = int(cost.argmin())
            cost[victim] = self.barred[victim] = np.inf
            self.barred[expert] = 0
            victims.append(victim)
        return victims


class DecayedLfu(Ranked):
    """LFU with decay: each use, hit or miss, scores 1, which halves every `half_life` tokens.

    With 64 this is the GPU's policy (moe/eviction.cuh), which looks at a window of slots instead of all.
    """

    def __init__(self, trace: Trace, cached: list[int], half_life: int) -> None:
        super().__init__(trace, cached)
        self.layers, self.decay, self.row = trace.layers, 0.5 ** (1 / half_life), 0

    def step(self, used: list[int], admitted: list[int]) -> list[int]:
        if self.row % self.layers == 0:
            self.score *= self.decay
        self.row += 1
        self.score[used] += 1
        return self.replace(used, admitted)


class Belady(Ranked):
    """Evicts the expert whose next use is furthest off: the optimum when every miss is admitted."""

    def __init__(self, trace: Trace, cached: list[int]) -> None:
        super().__init__(trace, cached)
        upcoming = [len(trace.chosen)] * trace.experts
        self.next_uses = []
        for row in reversed(range(len(trace.chosen))):
            self.next_uses.append([-upcoming[expert] for expert in trace.chosen[row]])
            for expert in trace.chosen[row]:
                upcoming[expert] = row
        self.score -= upcoming

    def step(self, used: list[int], admitted: list[int]) -> list[int]:
        self.score[used] = self.next_uses.pop()
        return self.replace(used, admitted)


MakePolicy = Callable[[Trace, list[int]], Policy]
POLICIES: dict[str, MakePolicy] = {
    "LRU": Lru,
    **{f"clock max={m} new={n}": partial(Clock, max_heat=m, new_heat=n) for m in (1, 3, 7, 15) for n in (0, 1)},
    **{f"LFU half-life={tokens}": partial(DecayedLfu, half_life=tokens) for tokens in (8, 64)},
    "Belady": Belady,
}


def replay(trace: Trace, make: MakePolicy, size: float, admit: float) -> Iterator[tuple[list[int], set[int]]]:
    """Yields each row's misses, and what is cached as the row begins. Chance picks the misses to admit."""
    chance = random.Random(0)
    initial = chance.sample(range(trace.experts), round(size * trace.experts))
    if len(initial) < len(trace.chosen[0]):
        raise SystemExit(f"a cache of {size:.1%} cannot hold one layer's experts")
    policy, cached, credit = make(trace, initial), set(initial), 0.0
    for used in trace.chosen:
        misses = [expert for expert in used if expert not in cached]
        yield misses, cached
        count, credit = divmod(credit + admit * len(misses), 1)
        admitted = misses if count == len(misses) else chance.sample(misses, int(count))
        cached.difference_update(policy.step(used, admitted))
        cached.update(admitted)


def print_hit_rates(trace: Trace, sizes: list[float]) -> None:
    columns = [(size, admit) for admit in ADMITTED_SHARES for size in sizes]
    uses = sum(map(len, trace.chosen))
    print(f"{'hit rate; cached':<20}" + "".join(f"{size:>8.0%}" for size, _ in columns))
    print(f"{'misses admitted':<20}" + "".join(f"{admit:>8.0%}" for _, admit in columns))
    for name, make in POLICIES.items():
        missed = (sum(len(misses) for misses, _ in replay(trace, make, *column)) for column in columns)
        print(f"{name:<20}" + "".join(f"{1 - count / uses:>8.1%}" for count in missed), flush=True)


def print_prefetching(trace: Trace, sizes: list[float], policy: str) -> None:
    top_k = len(trace.chosen[0])
    depths = sorted({min(depth, top_k) for depth in (1, 2, 4, top_k)})
    print(f"\nFetching the first N uncached experts of the early router's top {top_k}, beside {policy}")
    print("(misses covered / fetches wasted; the fetches do not change the cache)")
    print("cached" + "".join(f"{f'N={depth}':>16}" for depth in depths))
    for size in sizes:
        missed, fetched, useful = 0, dict.fromkeys(depths, 0), dict.fromkeys(depths, 0)
        rows = replay(trace, POLICIES[policy], size, 1.0)
        for predicted, (misses, cached) in zip(trace.predicted, rows, strict=True):
            missed += len(misses)
            right = [expert in misses for expert in predicted if expert not in cached]
            for depth in depths:
                fetched[depth] += min(depth, len(right))
                useful[depth] += sum(right[:depth])
        cells = (f"{useful[d] / max(missed, 1):.1%} / {1 - useful[d] / max(fetched[d], 1):.1%}" for d in depths)
        print(f"{size:>6.0%}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="*", help="UTF-8 files; without any, --trace is read")
    parser.add_argument("--trace", type=Path, help="a .npy file that keeps the routing between runs")
    parser.add_argument("--skip", type=int, default=300, help="tokens to drop from the start of each text")
    parser.add_argument("--tokens", type=int, default=512, help="tokens to take from each text")
    parser.add_argument("--top-k", type=int, default=8, choices=range(1, 9))
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.1, 0.3, 0.5], help="shares of all experts")
    parser.add_argument("--prefetch-policy", choices=POLICIES, default="LFU half-life=64", metavar="POLICY")
    args = parser.parse_args()
    if not args.texts and not args.trace:
        parser.error("give texts or --trace")
    rankings = record(args.texts, args.skip, args.tokens) if args.texts else np.load(args.trace)
    if args.texts and args.trace:
        np.save(args.trace, rankings)
    trace = to_trace(rankings, args.top_k)
    print(f"{rankings.shape[1]} tokens, {trace.layers} layers, top {args.top_k} of {rankings.shape[3]} experts\n")
    print_hit_rates(trace, args.sizes)
    print_prefetching(trace, args.sizes, args.prefetch_policy)


if __name__ == "__main__":
    main()
