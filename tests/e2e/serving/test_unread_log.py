"""A log that nobody reads costs lines and nothing else, and one that is read loses none."""

import contextlib
import fcntl
import json
import os
import subprocess
import threading

import pytest

import tiny
from harness import BINARY, Server, environment, free_port, wait_until
from operations import Metrics

PIPE_BYTES = 4096
REQUEST = {"prompt": "t5 t6", "max_tokens": 2, "ignore_eos": True}


class Piped(Server):
    """`serve`, whose standard output and error are one pipe that is full from the start, until `read` is called."""

    def __init__(self, *flags, blocking=True):
        self.port, self.api_key, self.lines = free_port(), None, []
        reader, writer = os.pipe()
        os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES))
        os.set_blocking(writer, blocking)
        command = [BINARY, "serve", "--device=cpu", "--log-format=json", f"--port={self.port}", *map(str, flags)]
        self.process = subprocess.Popen(
            command, env=environment(), stdout=writer, stderr=writer, start_new_session=True
        )
        os.close(writer)
        self.pid, self._log = self.process.pid, os.fdopen(reader)

    def read(self):
        reading = threading.Thread(target=lambda: [self.lines.append(line) for line in self._log], daemon=True)
        reading.start()
        return reading

    def log(self):
        return "".join(self.lines)

    def records(self, words):
        return [json.loads(line) for line in self.lines[:] if words in line]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


def send_refused(server, count):
    """Each gets a line in the log, which a long id makes longer."""
    with contextlib.closing(server.connect()) as connection:
        for number in range(count):
            headers = {"Content-Type": "application/json", "x-request-id": f"flood-{number:0120}"}
            connection.request("POST", "/v1/completions", b"{}", headers)
            with connection.getresponse() as response:
                assert response.status == 400 and response.read()


def test_every_role_goes_on_and_sigterm_ends_them_while_nobody_reads(model):
    with Piped("--model", model, "--log-level", "trace") as server:
        server.wait_loaded()
        send_refused(server, 300)
        for role in ("worker", "scheduler"):
            assert server.post("/v1/completions", REQUEST).status == server.get("/livez").status == 200
            (child,) = server.children(role)
            child.kill()
            child.wait(60)
            server.wait_for_health(lambda health, r=role: server.children(r) and health["status"] == "ok", "a restart")
        assert server.post("/v1/completions", REQUEST).status == 200
        assert server.stop() == 0


@pytest.mark.parametrize("blocking", [True, False])
def test_lines_are_dropped_and_counted_and_the_reader_is_told(model, blocking):
    def dropped(**labels):
        return Metrics(server.get("/metrics").text)("log_lines_dropped_total", **labels)

    with Piped("--model", model, blocking=blocking) as server:
        server.wait_loaded()
        sent = 0
        while not dropped():
            send_refused(server, 500)
            sent += 500
            assert sent < 10_000
        reading = server.read()
        (report,) = wait_until(lambda: server.records("lines were dropped"), "the report")
        assert (report["role"], report["dropped"]) == ("gateway", dropped(role="gateway"))
        assert dropped(role="scheduler") == dropped(role="worker", worker="worker-0") == 0
        wait_until(lambda: "\ncurl " in server.log(), "what the supervisor printed")
        send_refused(server, 100)
        assert server.stop() == 0
        reading.join()
        assert len(server.records("flood-")) + report["dropped"] == sent + 100


def test_a_reader_that_keeps_up_gets_the_last_line_before_an_exec_or_an_exit(model):
    with Piped("--model", model, "--inject-fault", "abort:cpu.embed.*") as server:
        reading = server.read()
        server.wait_for_health(lambda health: "SIGABRT" in (health["reason"] or ""), "the worker to give up")
        assert server.stop() == 0
        reading.join()
        assert server.records("so the process starts over")
    with Piped("--model", model / "absent") as server:
        server.read().join()
        assert server.process.wait() == 1 and "no such model" in server.log()
