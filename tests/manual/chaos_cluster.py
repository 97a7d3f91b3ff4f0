"""The processes of the chaos run, each of which can start again at its own address."""

import contextlib
import signal
import socket
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil

import harness
import kube
import tiny
from operations import Metrics

# Small enough that the prefix cache is full from the start, and that requests are now and then preempted.
WORKER_FLAGS = ["--device=cpu", "--moe-cpu-threads=1", "--num-tokens=2048", "--max-prefill-length=128"]
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off; add_header X-Gateway $upstream_addr always; include spillway.conf;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
}
"""


class Member:
    """One role's process, through all its lives."""

    def __init__(self, stack: contextlib.ExitStack, logs: Path, name: str, *flags: object) -> None:
        self.name, self.role = name, name.partition("-")[0]
        self.port, self.metrics_port = (stack.enter_context(reserved_port()) for _ in range(2))
        self.address = f"127.0.0.1:{self.port}"
        self._command = [self.role, "--port", self.port, "--metrics-port", self.metrics_port, *flags]
        self._log = logs / f"{name}.log"
        self._thawing: threading.Timer | None = None
        self.start()
        stack.callback(self.stop, signal.SIGKILL)

    def start(self) -> None:
        self.process = harness.Process(*self._command)

    def stop(self, signum: signal.Signals) -> None:
        self.thaw()
        try:
            code = self.process.stop(signum)
        finally:
            with self._log.open("a") as log:
                log.write(f"{self.process.log()}-- {signum.name}\n")
        assert code == (0 if signum == signal.SIGTERM else -signum), f"{self.name} exited with {code}"
        assert "panicked at" not in self.process.log(), f"{self.name} panicked"

    def freeze(self, seconds: float) -> None:
        self.process.process.send_signal(signal.SIGSTOP)
        self._thawing = threading.Timer(seconds, self.thaw)
        self._thawing.start()

    def thaw(self) -> None:
        if timer := self._thawing:
            timer.cancel()
            self.process.process.send_signal(signal.SIGCONT)
            self._thawing = None

    def is_frozen(self) -> bool:
        return self._thawing is not None

    def get(self, path: str) -> str | None:
        """What the metrics port says, if it says 200."""
        assert self.process.process.poll() is None, f"{self.name} died by itself:\n{self.process.log()}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{self.metrics_port}{path}") as reply:
            return str(reply.read().decode())
        return None

    def wait_ready(self) -> None:
        harness.wait_until(lambda: self.get("/readyz"), f"{self.name} to be ready")

    def metric(self, name: str, **labels: str) -> float:
        return Metrics(self.get("/metrics") or "")(name, **labels)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server can listen on again and again, and that no other connection is given in between."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Cluster:
    def __init__(self, stack: contextlib.ExitStack, folder: Path) -> None:
        model = tiny.write(folder / "tiny")
        self.scheduler = Member(stack, folder, "scheduler")
        dial = f"--scheduler={self.scheduler.address}"
        self.gateways = [Member(stack, folder, f"gateway-{n}", dial, "--drain-delay=1") for n in range(2)]
        self.workers = [Member(stack, folder, f"worker-{n}", dial, "--model", model, *WORKER_FLAGS) for n in range(3)]
        self.members = [self.scheduler, *self.gateways, *self.workers]

        self.port = stack.enter_context(reserved_port())
        site = (harness.ROOT / "deploy/nginx.conf").read_text()
        for example, port in zip((1919, 8001, 8002), (self.port, *(g.port for g in self.gateways)), strict=True):
            site = site.replace(f"127.0.0.1:{example}", f"127.0.0.1:{port}")
        (folder / "spillway.conf").write_text(site)
        (folder / "nginx.conf").write_text(NGINX)
        nginx = stack.enter_context(kube.daemon(folder, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"))
        harness.wait_until(lambda: nginx.poll() is not None or (folder / "nginx.pid").exists(), "nginx")
        assert nginx.poll() is None, (folder / "nginx.log").read_text()
        for member in self.members:
            member.wait_ready()

    def victims(self, role: str) -> list[Member]:
        """Those of a role that are neither spared nor frozen."""
        exposed = [self.scheduler, *self.gateways[1:], *self.workers[1:]]
        return harness.wait_until(lambda: [m for m in exposed if m.role == role and not m.is_frozen()], "a thaw")

    def thaw(self) -> None:
        for worker in self.workers:
            worker.thaw()

    def memory(self) -> dict[str, int]:
        """The resident bytes of each spared process, without mapped files such as its own code."""
        spared = (self.scheduler, self.gateways[0], self.workers[0])
        sizes = {member.name: psutil.Process(member.process.pid).memory_info() for member in spared}
        return {name: size.rss - size.shared for name, size in sizes.items()}

    def leftovers(self) -> list[str]:
        """The requests and pages that are still held, and the workers still missing, once the load has ended."""

        def held() -> list[str]:
            counts = {f"{gateway.name}'s open requests": gateway.metric("active_requests") for gateway in self.gateways}
            counts |= {f"{worker.name}'s pages": worker.metric("kv_pages", state="running") for worker in self.workers}
            counts |= {
                f"{state} requests": self.scheduler.metric(f"{state}_requests") for state in ("queued", "running")
            }
            counts["missing workers"] = len(self.workers) - self.scheduler.metric("workers", health="ok")
            return [f"{what} at the end: {count:g}" for what, count in counts.items() if count]

        with contextlib.suppress(AssertionError):
            harness.wait_until(lambda: not held(), "the cluster to settle", 60)
        return held()


@contextlib.contextmanager
def start(folder: Path) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, folder)
