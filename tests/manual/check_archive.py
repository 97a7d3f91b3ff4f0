#!/usr/bin/env python3
"""Check a release archive as a new user would meet it: verified, unpacked, and serving the default model.

    check_archive.py dist/spillway-VERSION-TARGET.tar.gz [--cpus Haswell,qemu64] [--without-kernels]

The program runs with nothing on its path, so with no Rust. `--cpus` also has it test its kernels under qemu-user as
each of those processors: Haswell has no AVX-512, and qemu64 no AVX at all. This needs only Python's own library, so
that it runs on Windows too.
"""

import argparse
import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "golden"))

from check_golden import Json, call

# Seconds, for a download of 2.5 GiB.
TIMEOUT = 1200
# What finds the hub, its cache and its certificates, and what Windows itself needs.
KEPT = ("HF_", "HOME", "SSL_", "HTTPS_PROXY", "NO_PROXY", "USERPROFILE", "LOCALAPPDATA", "SYSTEMROOT", "TEMP")
BARE = {name: value for name, value in os.environ.items() if name.upper().startswith(KEPT)} | {"PATH": ""}


def unpack(archive: Path, folder: Path) -> Path:
    sums = (archive.parent / "SHA256SUMS").read_text().splitlines()
    assert f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}" in sums, "the checksum differs"
    shutil.unpack_archive(archive, folder)
    (program,) = folder.glob("*/spillway*")
    return program


def doctor(*program: str | Path) -> Json:
    command = [*program, "doctor", "--json", "--device", "cpu", "--kernel-timeout", str(TIMEOUT)]
    report: Json = json.loads(subprocess.run(command, env=BARE, stdout=subprocess.PIPE, check=True).stdout)
    (cpu,) = report["devices"]
    assert cpu["status"] == "ok", cpu
    print(f"{cpu['name']}: kernels {sorted({kernel['chosen'].split('.')[-1] for kernel in cpu['kernels']})}")
    return report


def wait_ready(server: subprocess.Popen[bytes], port: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if call(port, "/health")["status"] in ("ok", "degraded"):
                return
        time.sleep(0.5)
    raise AssertionError(f"the server never became ready, and its exit code is {server.returncode}")


def serve(program: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with subprocess.Popen([program, "serve", "--port", port], env=BARE, cwd=program.parent) as server:
        try:
            wait_ready(server, port)
            question = {"role": "user", "content": "What is the capital of France?"}
            reply = call(port, "/v1/chat/completions", {"messages": [question], "temperature": 0, "max_tokens": 16})
        finally:
            server.terminate()
    answer = reply["choices"][0]["message"]["content"]
    assert "Paris" in answer, reply
    print(f"{reply['model']} answers: {answer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--cpus", default="")
    parser.add_argument("--without-kernels", action="store_true", help="accept a program with no GPU code in it")
    args = parser.parse_args()
    # Windows may hold the program's file for a moment after its last process has gone.
    with tempfile.TemporaryDirectory(prefix="解压 ", ignore_cleanup_errors=True) as folder:
        program = unpack(args.archive, Path(folder))
        embedded = doctor(program)["system"].get("embedded kernels", "none")
        assert args.without_kernels or embedded != "none", "the program holds no GPU kernels, so it needs NVRTC"
        serve(program)
        for cpu in filter(None, args.cpus.split(",")):
            doctor(shutil.which("qemu-x86_64") or "qemu-x86_64", "-cpu", cpu, program)


if __name__ == "__main__":
    main()
