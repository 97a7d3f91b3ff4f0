"""Replicas on one machine: one copy of the weights, and a share of the cores for each."""

import contextlib
import re
import resource
import shutil
import sys
from pathlib import Path

import psutil
import pytest

import tiny
from harness import BINARY, Server, serve, wait_until
from operations import Role

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")

SMALL = ("--num-tokens", 256, "--max-running-requests", 1, "--max-prefill-length", 8, "--deterministic")
ASK = {"prompt": "t5 t6 t7", "max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts take 96 MiB."""
    return tiny.write(tmp_path_factory.mktemp("replicas") / "wide", expert_width=16384)


@pytest.fixture(scope="module")
def alone(model):
    """One replica's reply, and its memory."""
    with serve(*SMALL, model=model) as server:
        assert not shared_files(*server.children("worker"))
        return reply(server), memory(server)


def reply(server, **more):
    return server.post("/v1/completions", ASK | more).json()["choices"]


def memory(server):
    """Without the program's own pages, whose share depends on how many other tests are running it."""
    maps = (part for worker in server.children("worker") for part in worker.memory_maps())
    return sum(part.pss for part in maps if part.path != str(BINARY))


def shared_files(process):
    """The inodes of the shared memory that it has mapped."""
    return set(re.findall(r"(\d+) +/memfd:spillway", Path(f"/proc/{process.pid}/maps").read_text()))


def test_replicas_keep_one_copy_which_outlives_each_of_them(model, alone):
    expected, one = alone
    with serve("--device", "cpu,cpu", *SMALL, model=model, expect="ok") as server:
        # Idle workers take turns.
        assert [reply(server), reply(server)] == [expected] * 2
        assert 96 << 20 < memory(server) < 1.2 * one
        for worker in server.health()["workers"]:
            (experts,) = (line for line in worker["memory_plan"] if line["name"] == "experts")
            assert experts["detail"].endswith("shared with other workers") and not worker["warnings"]
            assert server.log().count(f"Memory plan of {worker['id']} ") == 1

        files, cores = shared_files(server.children("worker")[0]), [w.cpu_affinity() for w in server.children("worker")]
        assert (
            psutil.cpu_count(logical=False) < 2
            or len(psutil.Process().cpu_affinity()) < 2
            or not {*cores[0]} & {*cores[1]}
        )
        for worker in server.children("worker"):
            worker.kill()
            server.wait_for_health(
                lambda health, old=worker.pid: (
                    health["status"] == "ok" and old not in (w["pid"] for w in health["workers"])
                ),
                "the worker's return",
            )
        assert [shared_files(worker) for worker in server.children("worker")] == [files] * 2
        assert [reply(server), reply(server)] == [expected] * 2


def test_a_replica_that_cannot_share_says_so_and_serves(model, alone):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, before[1]))
        try:
            server = stack.enter_context(serve("--share-weights", "on", *SMALL, model=model, expect=None))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        (worker,) = server.wait_loaded()["workers"]
        assert re.search("its own copy of the weights.*ulimit -f", " ".join(worker["warnings"]))
        assert reply(server) == alone[0] and not shared_files(*server.children("worker"))


def test_lone_workers_share_a_model_but_not_with_one_that_was_written_over_it(tmp_path):
    folder = tiny.write(tmp_path / "model")
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(Role("scheduler"))
        gateway = stack.enter_context(Server("--scheduler", scheduler.address, role="gateway"))

        def start(name):
            flags = ("--scheduler", scheduler.address, "--model", folder, "--served-model-name", name)
            worker = stack.enter_context(Role("worker", "--device", "cpu", *flags, *SMALL))
            wait_until(lambda: gateway.process.poll() is None and worker.probe("/readyz").status == 200, name)
            wait_until(lambda: gateway.get(f"/v1/models/{name}").status == 200, name)
            return shared_files(worker)

        first = start("first")
        assert first and start("second") == first
        before = reply(gateway, model="first")
        # The file keeps its inode and its size.
        shutil.copyfile(tiny.write(tmp_path / "tuned", seed=1) / "model.safetensors", folder / "model.safetensors")
        assert not start("tuned") & first
        assert reply(gateway, model="second") == before != reply(gateway, model="tuned")
