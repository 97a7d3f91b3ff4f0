"""What stands round a cluster in the tests: a scraper, a collector of traces, a certificate authority and a relay."""

import contextlib
import http.client
import json
import random
import select
import socket
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import harness
import programs

DIRECT = [("grpc.enable_http_proxy", 0)]


class Metrics:
    """A scrape, as prometheus_client reads it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum of the series of `spillway_NAME` that have these labels. There must be one."""
        found = [s.value for s in self.samples if s.name == f"spillway_{name}" and labels.items() <= s.labels.items()]
        assert found, f"no {name}{labels} in:\n{self.text}"
        return sum(found)


class Role(harness.Server):
    """A role, or `serve`, with a metrics port and JSON logs."""

    def __init__(self, role: str, *flags: object, env: harness.Variables | None = None) -> None:
        self.metrics_port = harness.free_port()
        super().__init__("--metrics-port", self.metrics_port, "--log-format", "json", *flags, role=role, env=env)
        self.address = f"127.0.0.1:{self.port}"

    def probe(self, path: str) -> harness.Reply:
        """A GET on the metrics port, once that is open."""

        def ask() -> harness.Reply | None:
            assert self.process.poll() is None, self.log()
            connection = http.client.HTTPConnection("127.0.0.1", self.metrics_port, timeout=harness.TIMEOUT)
            with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
                connection.request("GET", path)
                response = connection.getresponse()
                return harness.Reply(response.status, response.headers, response.read().decode())
            return None

        return harness.wait_until(ask, "the metrics port")

    def metrics(self) -> Metrics:
        return Metrics(self.probe("/metrics").text)

    def wait_readiness(self, words: str) -> harness.Reply:
        """Waits until `/readyz` says these words."""
        return harness.wait_until(lambda: reply if words in (reply := self.probe("/readyz")).text else None, words)

    def lines(self, words: str = "") -> list[dict[str, Any]]:
        """The lines of its log that hold these words."""
        whole = self.log().split("\n")[:-1]
        return [json.loads(line) for line in whole if line.startswith("{") and words in line]


def call(channel: grpc.Channel, method: str) -> Any:
    """Calls a method of `spillway.v1` with one empty message, and returns the stream of its replies."""
    return channel.stream_stream(f"/spillway.v1.{method}")(iter([b""]), timeout=harness.TIMEOUT)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP receiver. While `flowing` is clear, it takes calls and does not answer them."""

    def __init__(self) -> None:
        self.url = ""
        self.spans: list[tuple[str, Any]] = []
        self.resources: list[dict[str, str]] = []
        self.calls = 0
        self.flowing = threading.Event()
        self.flowing.set()

    def Export(self, request: Any, context: Any) -> Any:
        self.calls += 1
        self.flowing.wait()
        for batch in request.resource_spans:
            (service,) = (pair.value.string_value for pair in batch.resource.attributes if pair.key == "service.name")
            self.resources.append({pair.key: pair.value.string_value for pair in batch.resource.attributes})
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextlib.contextmanager
def collector(credentials: grpc.ServerCredentials | None = None) -> Iterator[Collector]:
    receiver, server = Collector(), grpc.server(ThreadPoolExecutor(8))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    if credentials:
        receiver.url = f"https://127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    else:
        receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        receiver.flowing.set()
        server.stop(0).wait()


class Authority:
    """Signs certificates with openssl."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.certificate, self._key = self._make("ca", "-addext", "basicConstraints=critical,CA:true")

    def _make(self, name: str, *more: object) -> tuple[Path, Path]:
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        request = "req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2".split()  # noqa: SIM905
        files = ["-subj", f"/CN={self.folder.name}-{name}", "-out", certificate, "-keyout", key]
        subprocess.run(
            [programs.find("openssl"), *request, *map(str, [*files, *more])], check=True, capture_output=True
        )
        return certificate, key

    def issue(self, name: str, host: str = "IP:127.0.0.1") -> tuple[Path, Path]:
        """A certificate and its key."""
        return self._make(name, "-CA", self.certificate, "-CAkey", self._key, "-addext", f"subjectAltName={host}")

    def flags(self, name: str, trust: "Authority | None" = None) -> list[object]:
        certificate, key = self.issue(name)
        return ["--tls-cert", certificate, "--tls-key", key, "--tls-ca", (trust or self).certificate]


class Relay:
    """Joins each connection to one of some loopback ports at random, as a Service does. While `flowing` is clear, bytes
    stop without any connection closing."""

    def __init__(self, *ports: int) -> None:
        self.ports = list(ports)
        self.flowing = threading.Event()
        self.flowing.set()
        self._choose = random.Random(1).choice
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        with near, contextlib.suppress(OSError), socket.socket() as far:
            far.connect(("127.0.0.1", self._choose(self.ports)))
            while True:
                for source in select.select([near, far], [], [])[0]:
                    self.flowing.wait()
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(data)

    def close(self) -> None:
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
