#!/usr/bin/env python3
"""Kills, stops and freezes the processes of a cluster under load, and checks that no request is lost.

    SPILLWAY_BIN=target/release/spillway .venv/bin/python tests/manual/chaos.py

Two gateways behind nginx, a scheduler and three workers run on loopback. Every reply must equal the one that an
undisturbed cluster gave, unless it was coming from a gateway that was killed. One gateway and one worker are spared,
and the scheduler for the second half, so that whatever the faults leak builds up in them.
"""

import argparse
import itertools
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))

import chaos_cluster
from chaos_cluster import Cluster, Member
from chaos_load import Outcome, make_requests, send_all

FAULTS = [(role, signum) for role in ("worker", "gateway", "scheduler") for signum in (signal.SIGKILL, signal.SIGTERM)]
FAULTS += [("worker", signal.SIGKILL), ("worker", signal.SIGSTOP)]
DISTINCT_REQUESTS = 100
# What a spared process may gain over the last third of the run, which covers an allocator's ups and downs.
MEMORY_SLACK = 4 << 20


@dataclass
class Settings:
    #: The minimum number of requests. The load also lasts until the rounds are over.
    requests: int = 2000
    #: The minimum number of rounds, each with every kind of fault.
    rounds: int = 6
    clients: int = 16
    #: Mean seconds between faults.
    interval: float = 2.5
    #: The longest that a worker stays frozen, in seconds.
    freeze: float = 30.0
    seed: int = 0


@dataclass
class FaultInjector:
    """Injects the faults, and records what the report needs."""

    cluster: Cluster
    settings: Settings
    #: The requests that have ended so far.
    outcomes: list[Outcome] = field(default_factory=list)
    injected: Counter[str] = field(default_factory=Counter)
    #: When each gateway was killed, as (its address, just before, just after).
    killed_gateways: list[tuple[str, float, float]] = field(default_factory=list)
    migrations: float = 0
    memory_before: dict[str, int] = field(default_factory=dict)

    def schedule(self, chance: random.Random) -> Iterator[tuple[str, signal.Signals]]:
        for turn in itertools.count():
            late = turn >= self.settings.rounds / 2
            faults = [fault for fault in FAULTS if not (late and fault[0] == "scheduler")]
            yield from chance.sample(faults, len(faults))
            if turn + 1 >= self.settings.rounds and len(self.outcomes) >= self.settings.requests:
                return

    def run(self) -> None:
        chance = random.Random(self.settings.seed)
        memory = []
        for role, signum in self.schedule(chance):
            time.sleep(chance.uniform(0.5, 1.5) * self.settings.interval)
            memory.append(self.cluster.memory())
            victim = chance.choice(self.cluster.victims(role))
            print(f"{time.strftime('%X')} {signum.name} for {victim.name}", file=sys.stderr)
            self.injected[f"{role} {signum.name}"] += 1
            if signum == signal.SIGSTOP:
                victim.freeze(chance.uniform(0.1, 1) * self.settings.freeze)
            else:
                self.restart(victim, signum)
        self.migrations += self.cluster.scheduler.metric("migrations_total")
        self.memory_before = memory[len(memory) * 2 // 3]

    def restart(self, victim: Member, signum: signal.Signals) -> None:
        if victim.role == "scheduler":
            self.migrations += victim.metric("migrations_total")
        before = time.monotonic()
        victim.stop(signum)
        if (victim.role, signum) == ("gateway", signal.SIGKILL):
            self.killed_gateways.append((victim.address, before, time.monotonic()))
        victim.start()
        victim.wait_ready()

    def may_fail(self, outcome: Outcome) -> bool:
        """Whether its connection broke because its own gateway was killed."""
        return outcome.broken and any(
            address == outcome.gateway and outcome.start <= after and before <= outcome.end
            for address, before, after in self.killed_gateways
        )


def disturb(cluster: Cluster, settings: Settings) -> dict[str, Any]:
    requests = make_requests(min(DISTINCT_REQUESTS, settings.requests), settings.seed)
    calm = send_all(cluster.port, enumerate(requests), settings.clients, [])
    assert not any(outcome.error for outcome in calm), [outcome.error for outcome in calm]
    expected = {outcome.index: outcome.reply for outcome in calm}
    assert all(len(expected[index].tokens) == request["max_tokens"] for index, request in enumerate(requests))

    injector, over = FaultInjector(cluster, settings), threading.Event()
    load = itertools.takewhile(lambda _: not over.is_set(), itertools.cycle(enumerate(requests)))
    with ThreadPoolExecutor(1) as background:
        sending = background.submit(send_all, cluster.port, load, settings.clients, injector.outcomes)
        try:
            injector.run()
        finally:
            over.set()
            cluster.thaw()
    outcomes = sending.result()

    problems, cut = [], 0
    for outcome in outcomes:
        whole = expected[outcome.index]
        if injector.may_fail(outcome) and outcome.reply.tokens == whole.tokens[: len(outcome.reply.tokens)]:
            cut += 1
        elif outcome.error or outcome.reply != whole:
            problems.append(f"request {outcome.index} through {outcome.gateway}: {outcome.error or 'another reply'}")
    problems += cluster.leftovers()
    memory = {name: (injector.memory_before[name], size) for name, size in cluster.memory().items()}
    problems += [
        f"{name} grew from {old} to {new} bytes" for name, (old, new) in memory.items() if new > old + MEMORY_SLACK
    ]
    return {
        "requests": len(outcomes),
        "tokens": sum(len(outcome.reply.tokens) for outcome in outcomes),
        "faults": dict(sorted(injector.injected.items())),
        "migrations": int(injector.migrations),
        "resubmissions": int(cluster.gateways[0].metric("resubmissions_total")),
        "cut_with_their_gateway": cut,
        "memory_mib": {name: [round(size / 2**20, 1) for size in sizes] for name, sizes in memory.items()},
        "problems": problems,
    }


def run(settings: Settings, logs: Path) -> dict[str, Any]:
    """The report of one run, whose `problems` should be empty. Every process's log is left in `logs`."""
    with chaos_cluster.start(logs) as cluster:
        return disturb(cluster, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in vars(Settings()).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    logs = Path(tempfile.mkdtemp(prefix="spillway-chaos-"))
    print(f"logs are in {logs}", file=sys.stderr)
    report = run(Settings(**vars(parser.parse_args())), logs)
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
