#!/usr/bin/env python3
"""Look for cliffs: time weight formats, architectures, sizes, options and forced cards, each against its limit.

    sweep.py FOLDER [--short] [--only REGEX]      writes few-layer checkpoints into FOLDER, --jobs at a time
    sweep.py --model CHECKPOINT                   runs every case on a checkpoint of your own

It ends with each case's share of its limit, worst first. A case is PROMPT:OUTPUT:STREAMS, perhaps with an option, and
its time is that of all its requests over HTTP, with every expert resident and no drafts. Its limit, for prefill and
for decode, is the longer of two times: its bytes at the memory's bandwidth, and its arithmetic at the rate of a large
matmul in torch. Few layers overstate what a request or a step costs whatever the model. Sliding windows count as full
attention. $SPILLWAY_BIN names the binary.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from gpu_check import BINARY, TESTS, health, serving

LAYERS = 4
FLAGS = "--speculation off --no-prefix-cache --max-running-requests 64 --num-tokens 140000"
ENDLESS_STRING = {"name": "text", "schema": {"type": "string", "minLength": 4096}}
OPTIONS: dict[str, dict[str, Any]] = {
    "": {},
    "logprobs": {"logprobs": 20},
    "echo": {"echo": True, "logprobs": 1},
    "n": {"n": 16},
    "top_p": {"top_p": 0.9},
    "penalty": {"presence_penalty": 1.5},
    "grammar": {"response_format": {"type": "json_schema", "json_schema": ENDLESS_STRING}},
}
USUAL = "512:1:1 8192:1:1 8:128:1 8:128:16"
EVERYTHING = (
    "1:1:1 16:1:1 64:1:1 128:1:1 512:1:1 2048:1:1 8192:1:1 32768:1:1 131072:1:1 512:1:16 "
    "8:128:1 8:128:2 8:128:4 8:128:8 8:128:16 8:128:32 8:128:64 32768:512:1 8192:512:16 "
    "8:128:1@logprobs 8:128:16@logprobs 2048:1:1@echo 8:128:1@n 2048:128:1@n 8:128:1@top_p 8:128:16@top_p "
    "8:128:1@penalty 8:128:16@penalty 8:128:1@grammar 8:128:16@grammar"
)


@dataclass(frozen=True)
class Subject:
    """One server: a generator in tests/bench with its arguments, and perhaps a forced card."""

    generator: str
    cases: str = USUAL
    card: str = ""
    flags: str = ""


GGUF_FORMATS = (
    "f32 f16 bf16 q8_0 q6_k q5_k q5_1 q5_0 q4_1 q4_0 q3_k q2_k q2_0 mxfp4 iq4_xs iq4_nl iq3_s iq3_xxs iq2_s iq2_xs "
    "iq2_xxs iq1_m iq1_s tq3_1s tq2_0 tq1_0"
)
MODEL_TYPES = "llama mistral mixtral gpt_oss glm4_moe flint granitemoe qwen2 qwen3 qwen3_next qwen3_5_text"
CARDS = "sm_60 sm_70 sm_75 sm_80 sm_86 sm_89 sm_100 sm_120"
Q4_K = "synth_gguf.py --format q4_k"
SUBJECTS = {
    "q4_k": Subject(Q4_K, EVERYTHING),
    "deterministic": Subject(Q4_K, flags="--deterministic"),
    **{card: Subject(Q4_K, card=card) for card in CARDS.split()},
    "fp8": Subject("synth_checkpoint.py"),
    "nvfp4": Subject("synth_checkpoint.py --format nvfp4"),
    **{name: Subject(f"synth_gguf.py --format {name}") for name in GGUF_FORMATS.split()},
    "qwen3_moe": Subject("synth_checkpoint.py --shape qwen3-30b-a3b"),
    "qwen4_exp": Subject("synth_checkpoint.py --shape qwen3.8-flash-next --experts 128 --ngram-rows 100000"),
    **{name: Subject(f"synth_transformers.py {name}") for name in MODEL_TYPES.split()},
}
#: A checkpoint, and the port that serves it.
Server = tuple[Path, int]
SHORT = "q4_k|sm_75|sm_86|fp8"


@cache
def matmul_rate(card: str) -> float:
    """FLOP/s of a large matmul in the fastest type that the card's kernels may use."""
    import torch

    side, rounds = 8192, 10
    matrix = torch.randn(side, side, device="cuda", dtype=torch.float32 if card == "sm_60" else torch.bfloat16)
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        torch.mm(matrix, matrix.T)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * float(side) ** 3 / min(times)


@dataclass(frozen=True)
class Roofline:
    #: /health's bytes of each kind.
    reads: dict[str, int]
    bandwidth: float
    matmul_rate: float
    #: Weights that a token is multiplied by, in the layers and in the LM head.
    layer_weights: float
    head_weights: float
    #: Query heads for each key head. Attention does as many operations for each byte of the KV cache.
    group: int

    def seconds(self, phase: Counter[str], sampled: int, pairs: float) -> float:
        """The least time for a phase's steps, which sample so many tokens and score so many pairs of them."""
        reads = self.reads
        moved = (
            phase["steps"] * reads["dense_bytes"]
            + phase["expert_uses"] * reads["expert_bytes"]
            + phase["context_tokens"] * reads["kv_bytes_per_token"]
            + 2 * phase["states"] * reads["state_bytes_per_sequence"]
        )
        operations = 2 * (phase["tokens"] * self.layer_weights + sampled * self.head_weights)
        operations += pairs * reads["kv_bytes_per_token"] * self.group
        return max(moved / self.bandwidth, operations / self.matmul_rate)


def inspect(checkpoint: Path) -> Any:
    return json.loads(subprocess.check_output([BINARY, "inspect", checkpoint, "--json", "--vram", "1024GiB"]))


def query_group(checkpoint: Path) -> int:
    if not checkpoint.is_dir():
        with checkpoint.open("rb") as file:
            # Each key is followed by its type and a 32-bit value.
            found = dict(re.findall(rb"\.attention\.(head_count(?:_kv)?)\x04\0\0\0(.{4})", file.read(1 << 16), re.S))
        heads, key_heads = (
            int.from_bytes(found.get(key, b"\1"), "little") for key in (b"head_count", b"head_count_kv")
        )
        return heads // key_heads
    config = json.loads((checkpoint / "config.json").read_text())
    config = config.get("text_config", config)
    return int(config["num_attention_heads"] // (config.get("num_key_value_heads") or config["num_attention_heads"]))


def roofline(checkpoint: Path, model: Any, worker: Any, rate: float, bandwidth: float) -> Roofline:
    weights: Counter[str] = Counter()
    for tensors in model["tensors"]:
        weights[tensors["class"]] += tensors["parameters"]
    head = weights["head"] or weights["embedding"]
    unused = sum(weights[kind] for kind in ("head", "embedding", "n-gram table", "draft head"))
    unchosen = weights["routed experts"] * (1 - model["experts_per_token"] / max(model["experts"], 1))
    layers = weights.total() - unused - unchosen
    return Roofline(
        worker["reads"], bandwidth or worker["bandwidths"]["memory"], rate, layers, head, query_group(checkpoint)
    )


def phases(port: int) -> list[Counter[str]]:
    """The worker's totals in prefill and in decode, once they have settled."""
    last, work = None, health(port)["workers"][0]["work"] or {}
    while work != last:
        time.sleep(0.02)
        last, work = work, health(port)["workers"][0]["work"] or {}
    totals = []
    for phase in (work.get(name) or {} for name in ("prefill", "decode")):
        uses = sum((phase.get("experts") or {}).get(kind, 0) for kind in ("hits", "pulls", "cpu_runs"))
        counts = {key: phase.get(key, 0) for key in ("steps", "tokens", "context_tokens")}
        totals.append(Counter(counts | {"expert_uses": uses}))
    return totals


def post(port: int, path: str, body: bytes) -> None:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=240) as reply:
        reply.read()


def run_case(port: int, limits: Roofline, vocabulary: int, case: str, rounds: int) -> tuple[float, float]:
    """The median seconds of a round after a warm-up, and their limit."""
    sizes, _, option = case.partition("@")
    prompt, output, streams = map(int, sizes.split(":"))
    settings = {"max_tokens": output, "ignore_eos": True, "temperature": 1.0} | OPTIONS[option]
    # Only chat has grammars.
    path = "/v1/chat/completions" if option == "grammar" else "/v1/completions"

    def body() -> bytes:
        ids = random.choices(range(2, vocabulary), k=prompt)
        chat = {"messages": [{"role": "user", "content": " ".join(f"t{token}" for token in ids)}]}
        return json.dumps(settings | (chat if option == "grammar" else {"prompt": ids})).encode()

    times, before = [], phases(port)
    with ThreadPoolExecutor(streams) as pool:
        for _ in range(1 + rounds):
            bodies = [body() for _ in range(streams)]
            began = time.perf_counter()
            list(pool.map(lambda sent: post(port, path, sent), bodies))
            times.append(time.perf_counter() - began)
    prefill, decode = (after - earlier for after, earlier in zip(phases(port), before, strict=True))
    prompts = len(times) * streams
    prefill["states"], decode["states"] = prompts, decode["tokens"]
    limit = limits.seconds(prefill, prompts * (prompt if option == "echo" else 1), prompts * prompt * (prompt + 1) / 2)
    limit += limits.seconds(decode, decode["tokens"], decode["context_tokens"])
    return median(times[1:]), limit / len(times)


def run_subject(name: str, subject: Subject, server: Server, args: argparse.Namespace) -> Iterator[tuple[float, str]]:
    """Each case's share of its limit and its line. One that fails has a negative share."""
    checkpoint, port = server
    model, rate = inspect(checkpoint), 1e12 * args.tflops if args.tflops else matmul_rate(subject.card)
    limits = roofline(checkpoint, model, health(port)["workers"][0], rate, 1e9 * args.gbps)
    for case in (args.cases or subject.cases).split():
        if sum(map(int, case.split(":")[:2])) > model["max_context"]:
            continue
        try:
            seconds, limit = run_case(port, limits, model["vocabulary"], case, args.rounds)
            share = limit / seconds
            yield share, f"{share:6.1%}  {name:14} {case:20} {1e3 * seconds:9.1f} ms, limit {1e3 * limit:.3g}"
        except OSError as error:
            yield -1, f"FAILED  {name:14} {case:20} {error}"


def write_checkpoint(generator: str, folder: Path) -> Path:
    script, *arguments = generator.split()
    out = Path(tempfile.mkdtemp(dir=folder)) / ("model.gguf" if script == "synth_gguf.py" else "model")
    command = [sys.executable, str(TESTS / "bench" / script), str(out), *arguments, "--layers", str(LAYERS)]
    subprocess.run(command, stdout=sys.stderr, check=True)
    return out


def run_wave(subjects: dict[str, Subject], args: argparse.Namespace) -> Iterator[tuple[float, str]]:
    """Writes the subjects' checkpoints and starts their servers side by side, and then times one after the other."""
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, ExitStack() as servers:
        with ThreadPoolExecutor(2 * len(subjects)) as pool:
            generators = {subject.generator for subject in subjects.values() if not args.model}
            written = {generator: pool.submit(write_checkpoint, generator, Path(folder)) for generator in generators}

            def start(name: str, subject: Subject) -> Server:
                checkpoint = args.model or written[subject.generator].result()
                flags = f"{FLAGS} {subject.flags} {args.flags}"
                return checkpoint, servers.enter_context(serving(checkpoint, subject.card or name, flags))

            started = {name: pool.submit(start, name, subject) for name, subject in subjects.items()}
        for name, subject in subjects.items():
            try:
                yield from run_subject(name, subject, started[name].result(), args)
            except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
                yield -1, f"FAILED  {name:14} {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", type=Path, nargs="?")
    source.add_argument("--model", type=Path)
    parser.add_argument("--short", action="store_true", help=f"the same as --only '{SHORT}'")
    parser.add_argument("--only", default=".*", help=f"a regex over {', '.join(SUBJECTS)}")
    parser.add_argument(
        "--cases", help=f"instead of each subject's own, as CASE[@OPTION]; options are{' '.join(OPTIONS)}"
    )
    parser.add_argument("--flags", default="", help="more flags for every server, as --flags='--one 1'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="servers that start at once, and share the card's memory")
    parser.add_argument("--tflops", type=float, help="the matmul rate, instead of measuring it")
    parser.add_argument(
        "--gbps", type=float, default=0, help="the memory's bandwidth; servers that start at once misjudge it"
    )
    args = parser.parse_args()
    for case in (args.cases or "").split():
        if not re.fullmatch(r"([1-9]\d*:){2}[1-9]\d*(@\w+)?", case) or case.partition("@")[2] not in OPTIONS:
            parser.error(f"{case} is not PROMPT:OUTPUT:STREAMS[@OPTION]")
    if min(args.rounds, args.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")

    chosen = [item for item in SUBJECTS.items() if re.fullmatch(SHORT if args.short else args.only, item[0])]
    if args.model:
        chosen = [(args.model.name, Subject("", EVERYTHING))]
    results = []
    for first in range(0, len(chosen), args.jobs):
        for result in run_wave(dict(chosen[first : first + args.jobs]), args):
            print(result[1], file=sys.stderr, flush=True)
            results.append(result)
    print("Share of the limit, worst first:", *(line for _, line in sorted(results)), sep="\n")
    sys.exit(not results or min(results)[0] < 0)


if __name__ == "__main__":
    main()
