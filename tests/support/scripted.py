"""A worker that says what a test tells it to, behind a real scheduler and gateway.

with scripted.cluster(scripted.model_metadata(scripted.byte_tokenizer(added=["<think>", "</think>"]))) as cluster:
    cluster.worker.say("<think>Hm.</think>Hello", pause=0.01)
    reply = cluster.server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
    assert "Hi" in cluster.worker.last_prompt and cluster.worker.last.max_tokens

`pb` holds every message and enum value of the `.proto` files. A dict can stand for a nested message.
"""

import contextlib
import hashlib
import math
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import harness

END = "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHUNK_BYTES = 1 << 20
PAGE_TOKENS = 16


def compile_protos() -> SimpleNamespace:
    root = harness.ROOT / "proto"
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "descriptors.bin")
        # It runs apart, as loading torch into a process that has loaded protoc aborts it.
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", "--include_imports"]
        subprocess.run([*protoc, f"--descriptor_set_out={out}", *map(str, root.rglob("*.proto"))], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    names: dict[str, Any] = {}
    for file in (pool.AddSerializedFile(file.SerializeToString()) for file in files):
        names |= {name: message_factory.GetMessageClass(kind) for name, kind in file.message_types_by_name.items()}
        names |= {value.name: value.number for enum in file.enum_types_by_name.values() for value in enum.values}
    return SimpleNamespace(**names)


pb = compile_protos()


def byte_tokenizer(added: Iterable[str] = (), special: Iterable[str] = ("<|im_start|>", END)) -> Tokenizer:
    """A byte-level tokenizer whose token N is the byte N. The special tokens follow, and then the added ones."""
    spare = map(chr, range(256, 512))
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    tokenizer = Tokenizer(models.BPE({chr(n) if n in printable else next(spare): n for n in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return tokenizer


def model_metadata(
    tokenizer: Tokenizer | None = None,
    template: str | None = TEMPLATE,
    name: str = "scripted",
    stop: Sequence[str] = (END,),
    **fields: Any,
) -> Any:
    """A `ModelMetadata` whose `eos_token` is the first of `stop`. `fields` replace any of its fields."""
    tokenizer = tokenizer or byte_tokenizer()
    stop_token_ids = [tokenizer.token_to_id(text) for text in stop]
    assert None not in stop_token_ids, f"the tokenizer lacks one of {stop}"
    usual = {
        "name": name,
        "tokenizer_json": tokenizer.to_str().encode(),
        "chat_template": template,
        "special_tokens": {"eos_token": stop[0]} if stop else {},
        "stop_token_ids": stop_token_ids,
        "vocab_size": tokenizer.get_vocab_size(),
    }
    return pb.ModelMetadata(**usual | fields)


@dataclass
class Script:
    """One reply. It ends early at a stop token or at `max_tokens`, and a resumed request gets the rest of it.

    After `output` comes `failure` if there is one, else the request's first stop token, else `output` again.
    """

    # Text, in which added and special tokens are recognized, or token ids.
    output: str | Sequence[int] = "Hello"
    # Seconds before the first token, and before each later report.
    first_pause: float = 0
    pause: float = 0
    tokens_per_report: int = 1
    # After this many tokens, the reply waits until `release` is set.
    hold_at: int | None = None
    release: threading.Event = field(default_factory=threading.Event)
    # The message of a finish with `failure_reason`.
    failure: str | None = None
    failure_reason: int = pb.FINISH_REASON_FAILED
    cached_tokens: int = 0


class Worker:
    """Attaches to the scheduler at `address`, and again after a loss. `status` sets `WorkerStatus` fields."""

    def __init__(
        self,
        address: str,
        model: Any = None,
        *,
        context: int = 32768,
        max_running: int = 64,
        token: str | None = None,
        **status: Any,
    ) -> None:
        self.metadata = model or model_metadata()
        self.tokenizer = Tokenizer.from_buffer(self.metadata.tokenizer_json)
        # Gives the script for a `Request`.
        self.script: Callable[[Any], Script] = lambda _: Script()
        # Each `Request` that was admitted, and each that was then cancelled.
        self.requests: list[Any] = []
        self.cancelled: list[Any] = []
        # What the scheduler takes to be running, by its id.
        self.running: dict[int, Any] = {}
        self._pages = max_running * math.ceil(context / PAGE_TOKENS)
        capacity = {"pages": self._pages, "page_tokens": PAGE_TOKENS, "max_running": max_running}
        capacity |= {"max_prefill_tokens": context, "max_model_len": context}
        usual = {"id": self.metadata.name, "pid": os.getpid(), "device": "cpu", "health": pb.HEALTH_OK}
        self._status = usual | {"capacity": capacity} | status
        self._address, self._headers = address, [("authorization", f"Bearer {token}")] if token else []
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_change = 0
        self._call: Any = None
        self._thread = threading.Thread(target=self._stay_attached, daemon=True)
        self._thread.start()

    def say(self, output: str | Sequence[int], **options: Any) -> Script:
        """Answers every request from now on with this `Script`."""
        script = Script(output, **options)
        self.script = lambda _: script
        return script

    @property
    def last(self) -> Any:
        return self.requests[-1]

    @property
    def last_prompt(self) -> str:
        return self.decode(self.last.prompt)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def set_status(self, **fields: Any) -> None:
        """Replaces these fields of its `WorkerStatus`. None clears one."""
        with self._lock:
            self._status |= fields
            if self._status["health"] not in (pb.HEALTH_OK, pb.HEALTH_DEGRADED):
                self.running.clear()
            self._outbox.put(pb.WorkerMessage(status=self._status))

    def report(self, **fields: Any) -> None:
        """Sends a `Report` with these fields."""
        with self._lock:
            usual = {"last_change": self._last_change, "free_pages": self._pages}
            self._outbox.put(pb.WorkerMessage(report=usual | fields))

    def crash(self) -> None:
        """Looks to the scheduler like a worker that is killed and restarts at once."""
        self._call.cancel()

    def close(self) -> None:
        """Looks to the scheduler like a killed worker."""
        with self._lock:
            self._closed.set()
            if self._call is not None:
                self._call.cancel()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stay_attached(self) -> None:
        # With a pool of its own, a fresh channel does not inherit the last one's back-off.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        while not self._closed.wait(0.05):
            with grpc.insecure_channel(self._address, options) as channel, contextlib.suppress(grpc.RpcError):
                for change in self._attach(channel):
                    self._apply(change)
            with self._lock:
                self.running.clear()
                self._outbox.put(None)

    def _attach(self, channel: grpc.Channel) -> Iterable[Any]:
        method = "/spillway.v1.WorkerLink/Attach"
        attach = channel.stream_stream(method, pb.WorkerMessage.SerializeToString, pb.Change.FromString)
        whole = self.metadata.SerializeToString(deterministic=True)
        label = {"digest": hashlib.sha256(whole).hexdigest(), "total_bytes": len(whole)}
        with self._lock:
            if self._closed.is_set():
                return ()
            self._outbox, self._last_change = queue.SimpleQueue(), 0
            self._outbox.put(pb.WorkerMessage(status=self._status | {"health": pb.HEALTH_LOADING}))
            for start in range(0, len(whole), CHUNK_BYTES):
                self._outbox.put(pb.WorkerMessage(metadata_chunk=label | {"data": whole[start : start + CHUNK_BYTES]}))
            self.set_status()
            self._call = attach(iter(self._outbox.get, None), metadata=self._headers)
            return self._call

    def _apply(self, change: Any) -> None:
        with self._lock:
            self._last_change, updates = change.number, []
            match change.WhichOneof("kind"):
                case "admit":
                    admit = self.running[change.admit.request_id] = change.admit
                    self.requests.append(admit.request)
                    threading.Thread(target=self._play, args=(admit, self.script(admit.request)), daemon=True).start()
                case "cancel" if dropped := self.running.pop(change.cancel.request_id, None):
                    self.cancelled.append(dropped.request)
                case "preempt" if dropped := self.running.pop(change.preempt.request_id, None):
                    finish = {"reason": pb.FINISH_REASON_PREEMPTED}
                    updates = [{"request_id": dropped.request_id, "attempt": dropped.attempt, "finish": finish}]
            self.report(updates=updates)

    def _play(self, admit: Any, script: Script) -> None:
        request, pause = admit.request, script.first_pause
        ids, finish = self._outcome(request, script)
        update: dict[str, Any] = {"cached_tokens": script.cached_tokens}
        if request.HasField("score_prompt_from"):
            update["prompt_scores"] = scored(request, request.prompt, request.score_prompt_from, len(request.prompt))
        start = len(request.generated)
        while "finish" not in update:
            if start == script.hold_at:
                script.release.wait(harness.TIMEOUT)
            self._closed.wait(pause)
            end = min(start + script.tokens_per_report, len(ids))
            end = min(end, script.hold_at) if script.hold_at and start < script.hold_at else end
            update |= {"tokens": scored(request, ids, start, end)} | ({"finish": finish} if end == len(ids) else {})
            with self._lock:
                if self.running.get(admit.request_id) is not admit:
                    return
                self.report(updates=[update | {"request_id": admit.request_id, "attempt": admit.attempt}])
                if "finish" in update:
                    del self.running[admit.request_id]
                else:
                    start, pause, update = end, script.pause, {}

    def _outcome(self, request: Any, script: Script) -> tuple[list[int], dict[str, Any]]:
        """All of a request's tokens, and its finish."""
        ids = self.encode(script.output) if isinstance(script.output, str) else list(script.output)
        stops = list(request.stop_token_ids)
        if script.failure is None:
            ids = ids + stops[:1] if stops else (ids or [0]) * request.max_tokens
        ids = ids[: request.max_tokens]
        if (stop := next((index for index, token in enumerate(ids) if token in stops), None)) is not None:
            return ids[: stop + 1], {"reason": pb.FINISH_REASON_STOP}
        if len(ids) == request.max_tokens:
            return ids, {"reason": pb.FINISH_REASON_LENGTH}
        return ids, {"reason": script.failure_reason, "message": script.failure}


def scored(request: Any, ids: Sequence[int], start: int, end: int) -> list[dict[str, Any]]:
    """Each token has a log-probability of -0.5. It is its own best alternative, ahead of "a", "b" and so on."""
    others = [{"id": ord("a") + rank, "logprob": -2.0 - rank} for rank in range(request.top_logprobs)]
    tokens = [{"id": token, "logprob": -0.5} for token in ids[start:end]]
    tops = [[token, *(other for other in others if other["id"] != token["id"])][: len(others)] for token in tokens]
    return [token | {"index": start + n, "top": top} for n, (token, top) in enumerate(zip(tokens, tops, strict=True))]


class Cluster(contextlib.ExitStack):
    """A scheduler, and whatever is then added to it. All of it stops on the way out."""

    # The first gateway and the first worker.
    server: harness.Server
    worker: Worker

    def __init__(self, *scheduler_flags: object, env: harness.Variables | None = None) -> None:
        super().__init__()
        self.port, self._flags, self._env = harness.free_port(), scheduler_flags, env
        self.address = f"127.0.0.1:{self.port}"

    def start_scheduler(self) -> None:
        """Starts it, or starts another on the same port once the last is dead."""
        self.scheduler = self.enter_context(
            harness.Process("scheduler", "--port", self.port, *self._flags, env=self._env)
        )

    def add_gateway(self, *flags: object) -> harness.Server:
        return self.enter_context(harness.Server("--scheduler", self.address, *flags, role="gateway", env=self._env))

    def add_worker(self, model: Any = None, **options: Any) -> Worker:
        """Attaches a `Worker`, and waits until the first gateway has it and, if it serves, its model."""
        token = (self._env or {}).get("SPILLWAY_CLUSTER_TOKEN")
        worker = self.enter_context(Worker(self.address, model, token=token, **options))
        name, serves = worker.metadata.name, options.get("health", pb.HEALTH_OK) in (pb.HEALTH_OK, pb.HEALTH_DEGRADED)

        def known(health: Any) -> bool:
            states = [each["status"] for each in health["workers"] if each["id"] == options.get("id", name)]
            overall = [health["status"], *(each["status"] for each in health.get("models", []) if each["name"] == name)]
            return bool(states) and (not serves or all(state in harness.SERVING for state in states + overall))

        self.server.wait_for_health(known, f"the worker of {name}")
        return worker


@contextlib.contextmanager
def cluster(
    model: Any = None,
    *,
    gateway: Sequence[object] = (),
    scheduler: Sequence[object] = (),
    env: harness.Variables | None = None,
    **options: Any,
) -> Iterator[Cluster]:
    """Runs a scheduler and a gateway with these flags, and a `Worker` with this `ModelMetadata` and these `options`."""
    with Cluster(*scheduler, env=env) as running:
        running.start_scheduler()
        running.server = running.add_gateway(*gateway)
        running.worker = running.add_worker(model, **options)
        yield running
