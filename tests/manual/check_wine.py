"""Runs the Windows program under Wine: serving, Chinese text, supervision, and restarts after a kernel's fault.

    apt-get install --no-install-recommends gcc-mingw-w64-x86-64-win32 wine wine64
    tests/manual/build-windows
    .venv/bin/python -m pytest tests/manual/check_wine.py

SPILLWAY_EXE names another program than that debug build.
"""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer

import harness
from harness import ROOT, SMOLLM2, Server, hub_folder, run, wait_until

EXE = Path(os.environ.get("SPILLWAY_EXE") or ROOT / "target/x86_64-pc-windows-gnu/debug/spillway.exe")
CHINESE = "请用中文回答：中国的首都是哪里？𠮷🙂"
# Rust's standard library takes its random numbers from a library that Wine has only from version 8.16 on.
PRNG = """#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
"""


@pytest.fixture(scope="module", autouse=True)
def wine(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Has the harness run the Windows program, from a folder with a Chinese name that also holds the model."""
    folder = tmp_path_factory.mktemp("wine") / "用户 李"
    folder.mkdir()
    shutil.copy(EXE, folder / "spillway.exe")
    compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-xc", "-", "-o", "bcryptprimitives.dll", "-ladvapi32"]
    subprocess.run(compiler, input=PRNG, text=True, cwd=folder, check=True)
    (folder / "模型 135M").symlink_to(hub_folder(SMOLLM2))
    launcher = folder / "spillway"
    launcher.write_text('#!/bin/sh\nexec wine "$0.exe" "$@"\n')
    launcher.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "BINARY", launcher)
        patch.setenv("WINEPREFIX", str(ROOT / "target/wine"))
        patch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winedbg.exe=")
        patch.setenv("WINEDEBUG", "-all")
        patch.setenv("LC_ALL", "C.UTF-8")
        patch.setenv("CHECK_WINE", str(os.getpid()))
        (ROOT / "target/wine").mkdir(exist_ok=True)
        # Wine's own processes must not count as children of the first server.
        subprocess.run(["wineserver", "--persistent"], check=True)
        subprocess.run(["wineboot"], check=True)
        yield
        subprocess.run(["wineserver", "--kill"], check=True)


def running(role: str = "") -> list[psutil.Process]:
    """Oldest first. Wine's processes have no parents that Linux knows of, so they are found by their variables."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            program, command = [*process.cmdline(), "", ""][:2]
            if program.endswith("spillway.exe") and role in ("", command):
                found += [process] * (process.environ().get("CHECK_WINE") == str(os.getpid()))
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def model() -> str:
    return "Z:" + str(harness.BINARY.with_name("模型 135M")).replace("/", "\\")


@contextlib.contextmanager
def serve(*flags: object, expect: str = "ok") -> Iterator[Server]:
    with harness.serve("--served-model-name", "小模型", *flags, model=model(), expect=None) as server:
        server.wait_for_health(lambda health: health["status"] == expect, f"the server to be {expect}")
        yield server
    wait_until(lambda: not running(), "every process to end", 30)


def answer(server: Server) -> str:
    body = {"messages": [{"role": "user", "content": CHINESE}], "temperature": 0, "max_tokens": 16}
    reply = server.post("/v1/chat/completions", body)
    assert reply.status == 200, reply.text
    return str(reply.json()["choices"][0]["message"]["content"])


def test_it_agrees_with_transformers_and_chinese_comes_back_whole() -> None:
    with serve() as server:
        golden: list[str | Path] = [
            ROOT / "tests/golden/check_golden.py",
            str(server.port),
            ROOT / "tests/golden/smollm2-135m.json",
        ]
        subprocess.run([sys.executable, *golden], check=True)

        ids = server.post("/tokenize", {"prompt": CHINESE}).json()["tokens"]
        assert ids == Tokenizer.from_file(str(hub_folder(SMOLLM2) / "tokenizer.json")).encode(CHINESE).ids
        # Given a line four times, the model writes it again.
        body = {"prompt": f"{CHINESE}\n" * 4, "temperature": 0, "max_tokens": len(ids)}
        assert "".join(event["choices"][0]["text"] for event in server.stream("/v1/completions", body)) == CHINESE

        chat = [str(harness.BINARY), "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "16"]
        expected = answer(server).strip()
        assert not expected.isascii()
        for words, piped in [([CHINESE], b""), ([], CHINESE.encode()), ([], CHINESE.encode("utf-16"))]:
            output = subprocess.run([*chat, *words], input=piped, stdout=subprocess.PIPE, check=True).stdout
            assert output.decode().strip() == expected
        # `echo` in cmd writes the system's code page, which is 437 in Wine's default locale.
        echoed = subprocess.run(chat, input="Où est le café?".encode("cp437"), stdout=subprocess.PIPE, check=True)
        assert echoed.stdout == subprocess.check_output([*chat, "Où est le café?"], input=b"")


def test_a_console_shows_chinese() -> None:
    screen, terminal = pty.openpty()
    command = [str(harness.BINARY), "inspect", "没有这个模型"]
    assert subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, check=False).returncode == 1
    assert "没有这个模型" in os.read(screen, 1 << 16).decode()


def test_children_come_back_and_stop_when_asked() -> None:
    with serve() as server:
        expected = answer(server)
        # A worker is two processes: its parent supervisor, and the one that computes.
        for role, index in [("gateway", 0), ("scheduler", 0), ("worker", 0), ("worker", 1)]:
            before = running(role)
            before[index].kill()
            wait_until(lambda: (now := running(role)) and not set(now) & set(before), role)  # noqa: B023
            server.wait_for_health(lambda health: health["status"] == "ok", f"the {role} to come back")
            assert answer(server) == expected
        # Wine turns this into a Ctrl-C for the supervisor alone, which must then tell its children.
        assert server.stop(signal.SIGINT) == 0
        assert "did not stop" not in server.log()


def test_a_kernel_that_crashes_or_hangs_is_replaced_and_no_child_outlives_a_killed_supervisor() -> None:
    report = json.loads(run("doctor", "--json", "--device", "cpu").stdout)
    assert report["host_memory"]["total"] == pytest.approx(psutil.virtual_memory().total, rel=0.01)
    variant = report["devices"][0]["kernels"][0]["chosen"].split(".")[-1]
    flaws = {"linear": ("segfault", "an access violation"), "norm": ("abort", "an abort"), "feed": ("hang", "hung")}
    injected = ",".join(f"{flaw}:cpu.{op}.*.{variant}" for op, (flaw, _) in flaws.items())
    with serve("--inject-fault", injected, "--kernel-timeout", 20, expect="degraded") as server:
        kernels = server.health()["workers"][0]["kernels"]
        reasons = {kernel["op"]: str(kernel["rejected"]) for kernel in kernels}
        assert all(words in reasons[op] for op, (_, words) in flaws.items()), reasons
        assert answer(server) and len(running()) == 5
        server.stop(signal.SIGKILL)

    doctor = run("doctor", "--device", "cpu", "--inject-fault", f"abort:cpu.norm.*.{variant}")
    assert doctor.returncode == 0 and "crashed with an abort" in doctor.stdout, doctor
    run("inspect", "没有这个模型").assert_mistake("没有这个模型")
