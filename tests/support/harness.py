"""Runs real `spillway` processes for the end-to-end tests.

with serve("--device", "cpu", model=folder) as server:
    reply = server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 4})
    assert reply.status == 200 and reply.json()["choices"]
"""

import contextlib
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("SPILLWAY_BIN") or ROOT / "target/debug/spillway").resolve()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SERVING = ("ok", "degraded")
# Seconds. Only a hang should ever reach it, even on a busy machine.
TIMEOUT = 240

T = TypeVar("T")
Variables = Mapping[str, str | None]


def hub_folder(model: str) -> Path:
    """A model's folder in the standard hub cache, downloaded if need be."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def free_port(count: int = 1) -> int:
    """The first of a run of ports. They lie below those that the system deals out, so no connection takes them."""
    while True:
        first = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = TIMEOUT) -> T:
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def environment(changes: Variables | None = None) -> dict[str, str]:
    """This process's environment without Spillway's settings, plus `changes`, where None unsets."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SPILLWAY_", "OTEL_"))}
    return {name: value for name, value in {**inherited, **(changes or {})}.items() if value is not None}


class Finished(subprocess.CompletedProcess[str]):
    def assert_mistake(self, *words: str) -> None:
        """Checks that the command failed with one line of output, which holds all of `words`."""
        assert self.returncode in (1, 2) and self.stdout == "", self
        assert len(self.stderr.splitlines()) == 1 and self.stderr.startswith("error: "), self.stderr
        assert all(word in self.stderr for word in words), self.stderr


def run(*arguments: object, env: Variables | None = None) -> Finished:
    """Runs a command that ends by itself."""
    command = [str(BINARY), *map(str, arguments)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=TIMEOUT, check=False)
    return Finished(done.args, done.returncode, done.stdout, done.stderr)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


class Process:
    """A `spillway` command in a process group of its own. As a context manager, it is stopped on the way out."""

    def __init__(self, *arguments: object, env: Variables | None = None) -> None:
        self._log = tempfile.NamedTemporaryFile("ab", prefix="spillway-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [BINARY, *map(str, arguments)],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.process.pid

    def log(self) -> str:
        """All that it and its children have printed."""
        return Path(self._log.name).read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        """The live processes of its session, orphans included."""
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def children(self, role: str) -> list[psutil.Process]:
        """The children that run "gateway", "scheduler" or "worker"."""
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:2] == [role]:
                    found.append(process)
        return found

    def stop(self, signum: int = signal.SIGTERM) -> int:
        """Signals the process, checks that nothing is left of it, and returns its exit code."""
        try:
            self.process.send_signal(signum)
            code = self.process.wait(30)
            wait_until(lambda: not self.family(), "its children to end", 30)
            return code
        finally:
            for process in self.family():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._log:
            try:
                self.stop()
                assert kind or "panicked at" not in self.log(), "a process panicked"
            finally:
                # pytest shows this if the test fails.
                print(self.log())


class Server(Process):
    """`spillway serve`, or a lone gateway, on a free port. Requests carry `--api-key` if it was given."""

    def __init__(self, *flags: object, role: str = "serve", env: Variables | None = None) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api_key = str(flags[flags.index("--api-key") + 1]) if "--api-key" in flags else None
        super().__init__(role, "--port", self.port, *flags, env=env)

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: Any = None, headers: Variables | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends a request, with bytes as they are and any other body as JSON. Leaving the block hangs up."""
        usual = {"Content-Type": "application/json", "Authorization": self.api_key and f"Bearer {self.api_key}"}
        sent = {name: value for name, value in {**usual, **(headers or {})}.items() if value is not None}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, data, sent)
            with connection.getresponse() as response:
                yield response

    def request(self, method: str, path: str, body: Any = None, headers: Variables | None = None) -> Reply:
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path: str, headers: Variables | None = None) -> Reply:
        return self.request("GET", path, headers=headers)

    def post(self, path: str, body: Any, headers: Variables | None = None) -> Reply:
        return self.request("POST", path, body, headers)

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """The JSON events of a streamed reply. Closing the generator hangs up."""
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def health(self) -> Any:
        return self.get("/health").json()

    def wait_for_health(self, condition: Callable[[Any], object], what: str) -> Any:
        """Polls `/health` until `condition` holds of its body, and returns the body."""

        def check() -> Any:
            assert self.process.poll() is None, f"spillway exited with {self.process.returncode}:\n{self.log()}"
            with contextlib.suppress(ConnectionError):
                health = self.health()
                return health if condition(health) else None

        return wait_until(check, what)

    def wait_loaded(self) -> Any:
        """Waits until every worker has either loaded or given up, and returns `/health`."""

        def loaded(health: Any) -> bool:
            workers = health["workers"]
            settled = all(worker["pid"] and worker["status"] != "loading" for worker in workers)
            return bool(workers) and settled and health["status"] != "loading"

        return self.wait_for_health(loaded, "the workers to load")


@contextlib.contextmanager
def serve(
    *flags: object,
    model: object = None,
    expect: str | tuple[str, ...] | None = SERVING,
    env: Variables | None = None,
) -> Iterator[Server]:
    """Runs `spillway serve`, on the CPU unless `flags` name a device, and checks afterwards that nothing is left.

    It waits for the workers and checks the status against `expect`. With `expect=None` it does not wait.
    """
    device = () if "--device" in flags else ("--device", "cpu")
    with Server(*(("--model", model) if model else ()), *device, *flags, env=env) as server:
        if expect:
            health = server.wait_loaded()
            assert health["status"] in ((expect,) if isinstance(expect, str) else expect), health
        yield server
