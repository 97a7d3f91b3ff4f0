#!/usr/bin/env python3
"""Run the accuracy checks or the speed cases of docs/performance.md on a GPU host.

    gpu_check.py golden CHECKPOINT [SETUP...]     on synth_checkpoint.py's output with --layers 8
    gpu_check.py same CHECKPOINT [SETUP...]       on the same, with --deterministic: every bit must agree
    gpu_check.py speed CHECKPOINT [SETUP...]      on its full output, synth_text.py's or synth_gguf.py's

Each setup is one server. Those named sm_XX force that card's kernels, and those that end in "embedded" turn NVRTC off.
Without any, all of the command's run but those that need a particular file or build. $SPILLWAY_BIN names the binary.

`speed` runs the `text` workload's cases on a checkpoint with an MTP head, and `plain`'s on any other. After
serve_bench.py's medians it prints a request's tokens a step and the expert cache's hit rate in decode, over all rounds.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

TESTS = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("SPILLWAY_BIN", str(TESTS.parent / "target/release/spillway"))

# They share the card, and each has half of the cache that one worker would.
TWO_STAGES = "--device cuda:0,cuda:0 --pipeline-parallel-size 2"

# 300 slots hold a seventh of the 2,048 experts, so every layer evicts.
GOLDEN = {
    "resident": "--moe-strategy resident",
    "offload": "--moe-strategy offload --moe-cache-size 300",
    "hybrid": "--moe-strategy hybrid --moe-cache-size 300",
    "cpu": "--moe-strategy cpu",
    "offload-pin-limit": "--moe-strategy offload --moe-cache-size 300 --pin-limit 1GiB",
    "hybrid-pin-limit": "--moe-strategy hybrid --moe-cache-size 300 --pin-limit 1GiB",
    # VRAM, RAM and the disk each have some experts, and evicted prefixes go to RAM.
    "tiers": "--moe-cache-size 600 --ram-limit 6GiB --prefix-cache-ram 256MiB",
    # The long prompt's steps borrow from the expert cache.
    "elastic": "--moe-strategy hybrid --vram-limit 8GiB",
    "stages": f"{TWO_STAGES} --moe-strategy hybrid --moe-cache-size 150",
    "stages-resident": f"{TWO_STAGES} --moe-strategy resident --stage-transport grpc",
}
GOLDEN |= dict.fromkeys(["sm_60", "sm_86", "sm_120"], GOLDEN["hybrid"])
GOLDEN_FLAGS = "--max-running-requests 64 --num-tokens 40000 --moe-cpu-threads 2"
GOLDEN_RUNS = [("synth-8-layers", 1), ("synth-8-layers", 8), ("synth-8-layers", 64), ("synth-8-layers-long", 1)]

# The last has too few pages of its own for the long prompt, and borrows from the expert cache.
SAME = {
    "plain": "--moe-strategy resident --num-tokens 70000 --speculation off --no-prefix-cache",
    "drafts": "--moe-strategy resident --num-tokens 70000 --draft-tokens 3 --max-prefill-length 1000",
    "offload": "--moe-cache-size 300 --num-tokens 70000",
    "streamed": "--moe-cache-size 100 --num-tokens 70000",
    "stages": f"{TWO_STAGES} --moe-cache-size 150 --num-tokens 70000 --draft-tokens 3 --max-prefill-length 1000",
    "borrowing": "--vram-limit 4GiB",
}


class SpeedSetup(NamedTuple):
    flags: str
    #: The cases for each workload. `text` defaults to `plain`'s.
    plain: str
    text: str | None = None


RESIDENT = "--num-tokens 70000"
CACHED_30 = f"{RESIDENT} --moe-cache-size 3072 --vram-limit 16GiB"
HALVES = f"{RESIDENT} {TWO_STAGES} --layer-split 20,20"
TOP_P, QWEN_SAMPLING = '{"top_p":0.9}', '{"top_k":20,"top_p":0.95,"presence_penalty":1.5}'
SPEED = {
    "30%": SpeedSetup(
        CACHED_30,
        "512:256:1 512:128:8 64:4:1 8192:4:1 32768:256:1 32768+64:4:1",
        "512:512:1 32768:256:1 512:256:8",
    ),
    "10%": SpeedSetup(f"{RESIDENT} --moe-cache-size 1024 --vram-limit 10GiB", "512:256:1", "512:512:1"),
    "Q4 8GiB": SpeedSetup(f"{RESIDENT} --moe-cache-mem 3GiB --vram-limit 8GiB", "512:512:1"),
    "desktop": SpeedSetup(
        f"{CACHED_30} --moe-cpu-threads 8 --disable-kernels 'amx,avx512*' --pin-limit 15GiB",
        "512:4:1 8192:4:1 512:512:1",
    ),
    "all": SpeedSetup(
        RESIDENT,
        f"512:256:1 512:256:1@{TOP_P} 512:128:64 512:4:1 8192:4:1",
        f"512:512:1 512:512:1@{TOP_P} 512:512:1@{QWEN_SAMPLING} 512:256:16",
    ),
    "30%-ram-24GiB": SpeedSetup(f"{CACHED_30} --ram-limit 24GiB", "512:512:1 8192:4:1"),
    "30%-ram-12GiB": SpeedSetup(f"{CACHED_30} --ram-limit 12GiB", "512:128:1"),
    "16GiB": SpeedSetup("--vram-limit 16GiB", "512:256:1 65000:256:1 512:256:1"),
    "30%-offload": SpeedSetup(f"{CACHED_30} --moe-strategy offload", "512:256:1"),
    "cpu": SpeedSetup(f"{RESIDENT} --moe-strategy cpu", "512:256:1"),
    "9GiB": SpeedSetup(f"{RESIDENT} --moe-cache-mem 9GiB --vram-limit 16GiB", "512:256:1 8192:4:1"),
    "20GiB": SpeedSetup("--moe-cache-mem 20GiB --num-tokens 40000", "512:256:1 32768:256:1"),
    "stages-30%": SpeedSetup(f"{HALVES} --moe-cache-size 1536 --vram-limit 10GiB", "512:256:1"),
    "stages-30%-grpc": SpeedSetup(
        f"{HALVES} --moe-cache-size 1536 --vram-limit 10GiB --stage-transport grpc", "512:256:1"
    ),
    "stages-all": SpeedSetup(HALVES, "512:256:1"),
    "sm_75": SpeedSetup(RESIDENT, "2048:4:1 512:64:1"),
    "sm_60-all": SpeedSetup(RESIDENT, "2048:4:1 512:64:1"),
    "sm_86-all": SpeedSetup(RESIDENT, "8192:4:1"),
}
SPEED |= dict.fromkeys(["sm_86", "sm_120"], SpeedSetup(CACHED_30, "512:256:1 512:128:8 64:4:1 8192:4:1"))

EMBEDDED = ["embedded", "sm_60-embedded", "sm_86-embedded", "sm_120-embedded"]
GOLDEN |= dict.fromkeys([*EMBEDDED, "sm_70", "sm_75"], GOLDEN["hybrid"])
SPEED |= dict.fromkeys(EMBEDDED, SPEED["sm_86"])
# The first need a build with embedded kernels, and the others are timed on the Q4_K file.
ONLY_WHEN_NAMED = [*EMBEDDED, "Q4 8GiB", "sm_60-all", "sm_70", "sm_75", "sm_86-all"]
ONLY_WHEN_NAMED += ["30%-ram-24GiB", "30%-ram-12GiB"]

#: The variants that a forced card before Ampere must not run.
LACKING = dict.fromkeys(["sm_70", "sm_75"], ("warpgroup", "tensor")) | {"sm_60": ("warpgroup", "tensor", "tensor-f16")}


def health(port: int) -> Any:
    try:
        return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=10))
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)
    except OSError:
        return {"status": "loading", "workers": []}


def variables(setup: str) -> dict[str, str]:
    forced = {"SPILLWAY_CUDA_TARGET": setup.partition("-")[0]} if setup.startswith("sm_") else {}
    return forced | ({"SPILLWAY_NVRTC": "off"} if setup in EMBEDDED else {})


def check_kernels(setup: str, worker: Any) -> None:
    """Prints the variants that serve, and makes sure that the setup's variables took effect."""
    chosen = [kernel["chosen"] for kernel in worker["kernels"]]
    print(f"     {setup}: {' '.join(name.partition('.')[2] for name in chosen)}", flush=True)
    for lost in (lost for kernel in worker["kernels"] for lost in kernel["rejected"]):
        if not lost["reason"].startswith("unsuited") and not lost["name"].endswith(("portable", "stream-wait")):
            print(f"     {setup}: not {lost['name']}: {lost['reason']}", flush=True)
    forced = variables(setup).get("SPILLWAY_CUDA_TARGET")
    lacking = LACKING.get(forced, ("warpgroup",)) if forced else ()
    if any(name.endswith(lacking) for name in chosen):
        raise RuntimeError(f"it runs kernels that {forced} lacks")
    if setup in EMBEDDED and "libnvrtc" in Path(f"/proc/{worker['pid']}/maps").read_text():
        raise RuntimeError("it has loaded NVRTC")


@contextlib.contextmanager
def serving(checkpoint: Path, setup: str, flags: str, statuses: tuple[str, ...] = ("ok",)) -> Iterator[int]:
    """A server that is up on its fastest kernels, and its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    command = [BINARY, "serve", "--model", str(checkpoint), "--port", str(port)]
    command += [] if "--device" in flags else ["--device", "cuda:0"]
    with subprocess.Popen(command + shlex.split(flags), stdout=sys.stderr, env=os.environ | variables(setup)) as server:
        try:
            while (state := health(port))["status"] == "loading" and server.poll() is None:
                time.sleep(0.05)
            if state["status"] not in statuses:
                raise RuntimeError(f"{state['status']}: {[worker['reason'] for worker in state['workers']]}")
            check_kernels(setup, state["workers"][0])
            yield port
        finally:
            server.send_signal(signal.SIGTERM)


def script(name: str, *arguments: object) -> tuple[bool, str]:
    command = [sys.executable, str(TESTS / name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode == 0, (done.stdout + done.stderr[-300:]).strip()


def post(port: int, route: str, body: dict[str, Any]) -> Any:
    url, headers = f"http://127.0.0.1:{port}{route}", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=240) as reply:
        return json.load(reply)


def complete(port: int, body: dict[str, Any]) -> Any:
    return post(port, "/v1/completions", body)["choices"][0]


def memory(port: int) -> str:
    """What the worker holds on the host, and what is in use on the whole card."""
    status = Path(f"/proc/{health(port)['workers'][0]['pid']}/status").read_text().splitlines()
    host = [" ".join(line.split()) for line in status if line.startswith(("VmHWM", "VmRSS"))]
    if not shutil.which("nvidia-smi"):
        return ", ".join(host)
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader"]
    return ", ".join([*host, f"GPU: {subprocess.check_output(query, text=True).strip()}"])


def golden(checkpoint: Path, setup: str, extra: str) -> bool:
    passed = True
    with serving(checkpoint, setup, f"{GOLDEN[setup]} {GOLDEN_FLAGS} {extra}") as port:
        for file, streams in GOLDEN_RUNS:
            ok, text = script("golden/check_golden.py", port, TESTS / f"golden/{file}.json", "--streams", streams)
            print(f"{'ok  ' if ok else 'FAIL'} {setup}, {file}, {streams} streams: {text}", flush=True)
            passed &= ok
        print(f"     {setup}: {health(port)['workers'][0]['experts']}", flush=True)
    return passed


def same(checkpoint: Path, setup: str, extra: str) -> set[str]:
    """Digests of some replies: one after another, and then all at once on cached prefixes."""
    seeded = random.Random(1)
    prompts = [seeded.choices(range(2, 248000), k=length) for length in (1, 5, 70, 300, 2000, 9000, 50000)]
    common: dict[str, Any] = {"max_tokens": 100, "seed": 1, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    # Few ids make a text that repeats, so that lookups are accepted.
    repeats: dict[str, Any] = {"prompt": [5], "logit_bias": {"5": 40, "6": 40}}
    bodies = [common | repeats, *(common | {"prompt": prompt} for prompt in prompts)]
    with serving(checkpoint, setup, f"{SAME[setup]} --deterministic {extra}") as port, ThreadPoolExecutor(8) as pool:
        runs = [list(each(lambda body: complete(port, body), bodies)) for each in (map, pool.map)]
        worker = health(port)["workers"][0]
    digests = {hashlib.sha256(json.dumps(run).encode()).hexdigest()[:12] for run in runs}
    drafts = {source: worker["work"][f"{source}_drafts"] for source in ("lookup", "head")}
    print(f"{setup}: {digests} {drafts} {worker['cache']} {worker['experts']}", flush=True)
    return digests


def counters(worker: Any) -> Counter[str]:
    """The worker's totals over its decode steps. `rows` counts each request in each step, and each draft."""
    work = worker["work"]
    totals = Counter(rows=work["decode"]["tokens"])
    for counts in (work["decode"]["experts"], work["lookup_drafts"], work["head_drafts"]):
        totals.update(counts or {})
    return totals


def decode_summary(counted: Counter[str]) -> str:
    parts = []
    if request_steps := counted["rows"] - counted["drafted"]:
        parts.append(f"{1 + counted['accepted'] / request_steps:.2f} tokens a step")
        parts.append(f"{counted['drafted'] / request_steps:.2f} drafts a step")
    if lookups := counted["hits"] + counted["pulls"] + counted["cpu_runs"]:
        parts.append(f"hit rate {counted['hits'] / lookups:.1%}")
    return ", ".join([*parts, str(dict(counted))])


def has_mtp_head(checkpoint: Path) -> bool:
    if checkpoint.is_dir():
        return (checkpoint / "mtp.safetensors").exists()
    # synth_gguf.py writes the model's metadata before the tokenizer's.
    with checkpoint.open("rb") as file:
        return b"nextn_predict_layers" in file.read(4096)


def vocabulary(checkpoint: Path) -> int:
    # synth_gguf.py's file has no config.json, and the usual vocabulary.
    config = json.loads((checkpoint / "config.json").read_text()) if checkpoint.is_dir() else {"vocab_size": 248000}
    return int(config.get("text_config", config)["vocab_size"])


def speed(checkpoint: Path, setup: str, extra: str, cases: str | None, rounds: int) -> bool:
    flags, plain, text_cases = SPEED[setup]
    workload, usual = ("text", text_cases or plain) if has_mtp_head(checkpoint) else ("plain", plain)
    passed, began = True, time.monotonic()
    with serving(checkpoint, setup, f"{flags} {extra}") as port:
        complete(port, {"prompt": "t5", "max_tokens": 1})
        print(f"{setup}: the {workload} workload, first reply after {time.monotonic() - began:.1f} s", flush=True)
        for case in (cases or usual).split():
            before = counters(health(port)["workers"][0])
            prefix, _, sizes = case.partition("@")[0].rpartition("+")
            options = ["--prefix", prefix or 0, "--settings", case.partition("@")[2] or "{}", "--rounds", rounds]
            ok, text = script("bench/serve_bench.py", port, sizes, *options, "--vocabulary", vocabulary(checkpoint))
            worker = health(port)["workers"][0]
            summary = decode_summary(counters(worker) - before)
            print(f"{setup}: {case}: {text} {summary}, {worker['cache']['backed_pages']} pages", flush=True)
            passed &= ok
        print(f"{setup}: {memory(port)}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["golden", "same", "speed"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("setups", nargs="*")
    parser.add_argument("--flags", default="", help="more flags for every server, as --flags='--one 1'")
    parser.add_argument("--cases", help="speed cases to run instead of each setup's own, as [PREFIX+]CASE[@JSON]")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    known = {"golden": list(GOLDEN), "same": list(SAME), "speed": list(SPEED)}[args.command]
    if unknown := set(args.setups) - set(known):
        parser.error(f"no setup {', '.join(unknown)}; there are {', '.join(known)}")

    digests: set[str] = set()

    def run(setup: str) -> bool:
        try:
            if args.command == "same":
                digests.update(same(args.checkpoint, setup, args.flags))
                return len(digests) == 1
            if args.command == "golden":
                return golden(args.checkpoint, setup, args.flags)
            return speed(args.checkpoint, setup, args.flags, args.cases, args.rounds)
        except (RuntimeError, OSError) as error:
            print(f"FAIL {setup}: {error}", flush=True)
            return False

    # Accuracy checks share the card; timings have it alone.
    setups = args.setups or [name for name in known if name not in ONLY_WHEN_NAMED]
    with ThreadPoolExecutor(1 if args.command == "speed" else len(known)) as pool:
        sys.exit(not all(list(pool.map(run, setups))))


if __name__ == "__main__":
    main()
