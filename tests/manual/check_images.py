#!/usr/bin/env python3
"""Build the CPU and CUDA images from their Dockerfiles, and serve a request from each as the image's own user.

    sudo .venv/bin/python tests/manual/check_images.py [--binary target/release/spillway] [--work FOLDER]

It needs Debian's buildah and debootstrap, but no container engine, registry or GPU. Stand-ins made with debootstrap
replace the Dockerfiles' bases. The one for Rust gets this machine's toolchain, or with `--binary` a `cargo` that
only puts that program where the compiler would. The program must run on Debian 12.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/support"), str(ROOT / "tests/golden")]

import tiny  # noqa: E402
from check_golden import Json, call  # noqa: E402
from harness import free_port  # noqa: E402

TIMEOUT = 300
USER = "10001"
INSTALL = "apt-get update && apt-get install -y --no-install-recommends"
CARGO = "#!/bin/sh\nexec install -D /prebuilt/spillway target/release/spillway\n"


class Buildah:
    """With a store of its own in `folder`, so that no stand-in is ever taken for the real image."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.command = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run"]

    def __call__(self, *arguments: str | Path) -> str:
        return subprocess.run([*self.command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def build(self, tag: str, dockerfile: Path, context: Path) -> None:
        flags = ["--isolation=chroot", "--pull-never", f"--tag={tag}", f"--file={dockerfile}"]
        subprocess.run([*self.command, "bud", *flags, context], check=True)

    def stand_in(self, tag: str, context: Path, *steps: str) -> None:
        (self.folder / "Dockerfile").write_text("\n".join(steps))
        self.build(tag, self.folder / "Dockerfile", context)


def make_stand_ins(buildah: Buildah, binary: Path | None) -> None:
    bases = re.findall(r"^FROM (\S+)", (ROOT / "deploy/docker/Dockerfile.cuda").read_text(), re.MULTILINE)
    rust, python, debian = bases
    tree, files = buildah.folder / "debian", buildah.folder / "files"
    if not tree.exists():
        partial = tree.with_suffix(".partial")
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", partial], check=True)
        shutil.rmtree(partial / "var/cache/apt/archives")
        partial.rename(tree)
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    buildah.stand_in(debian, tree, "FROM scratch", "COPY . /", f"ENV PATH={path}")

    # The stages that only build trust what this machine trusts, as a proxy or a mirror may require.
    files.mkdir(exist_ok=True)
    shutil.copy(ssl.get_default_verify_paths().cafile, files / "trusted.pem")
    trusting = [f"FROM {debian}", "COPY trusted.pem /", "ENV PIP_CERT=/trusted.pem CARGO_HTTP_CAINFO=/trusted.pem"]
    buildah.stand_in(python, files, *trusting, f"RUN {INSTALL} python3-pip")
    if binary:
        shutil.copy(binary, files / "spillway")
        (files / "cargo").write_text(CARGO)
        (files / "cargo").chmod(0o755)
        buildah.stand_in(rust, files, f"FROM {debian}", "COPY spillway /prebuilt/", "COPY cargo /usr/local/bin/")
    else:
        toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
        shutil.copytree(toolchain, files / "rust", ignore=shutil.ignore_patterns("doc"), dirs_exist_ok=True)
        buildah.stand_in(rust, files, *trusting, "COPY rust /usr/local/", f"RUN {INSTALL} build-essential")


class Container:
    """One of an image, with the tiny model at /model."""

    def __init__(self, buildah: Buildah, image: str) -> None:
        self.config = json.loads(buildah("inspect", "--type=image", image))["OCIv1"]["config"]
        self.name = buildah("from", "--pull-never", image)
        self.run = [*buildah.command, "run", "--isolation=chroot", f"--volume={buildah.folder}/model:/model:ro"]

    def output(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*self.run, self.name, *command], capture_output=True, text=True, timeout=TIMEOUT)

    def command(self, port: str, *arguments: str) -> list[str]:
        """The image's own, or with `arguments` in the place of its CMD. The network is the host's, hence loopback."""
        own = [*self.config["Entrypoint"], *(arguments or self.config["Cmd"])]
        return [*own, "--model=/model", "--host=127.0.0.1", f"--port={port}"]

    @contextlib.contextmanager
    def serve(self, *arguments: str) -> Iterator[tuple[str, Json]]:
        """Gives its port, and its health once that is settled."""
        port = str(free_port())
        command = [*self.run, "--env=SPILLWAY_ALLOW_ANONYMOUS=true", self.name, *self.command(port, *arguments)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as server:
            try:
                yield port, self.settled(server, port)
            finally:
                # buildah answers by killing the command, and prints that as an error.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGTERM)

    def settled(self, server: subprocess.Popen[bytes], port: str) -> Json:
        """Asks with the image's curl, as Compose's health check does."""
        deadline = time.monotonic() + TIMEOUT
        while server.poll() is None and time.monotonic() < deadline:
            health: Json = json.loads(self.output("curl", "-s", f"http://127.0.0.1:{port}/health").stdout or "{}")
            if health.get("status", "loading") != "loading":
                return health
            time.sleep(1)
        raise AssertionError(f"the server never settled, and its exit code is {server.returncode}")


def check(container: Container, flavor: str) -> str:
    """Returns the reply's text."""
    refusal = container.output(*container.command(str(free_port())))
    assert refusal.returncode == 2 and "needs an API key" in refusal.stderr, refusal

    if flavor == "cuda":
        # With no driver the program never looks for NVRTC, so the loader is asked by the same name.
        mapped = container.output(
            "env", "LD_PRELOAD=libnvrtc.so.12 libnvrtc-builtins.so.12.9", "cat", "/proc/self/maps"
        )
        assert "/libnvrtc.so" in mapped.stdout and "/libnvrtc-builtins.so" in mapped.stdout, mapped
        with container.serve() as (_, health):
            print(f"cuda:0 is {health['status']}: {health.get('reason')}")
            assert health["status"] == "ok" or "driver" in health["reason"], health

    with container.serve(*["serve", "--device=cpu"] * (flavor != "cpu")) as (port, health):
        assert health["status"] == "ok", health
        status = Path(f"/proc/{health['workers'][0]['pid']}/status").read_text()
        assert re.findall(r"^[UG]id:\s(\d+)", status, re.MULTILINE) == [USER, USER], status
        reply = call(
            port, "/v1/completions", {"prompt": "t5 t6", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        )
    assert reply["usage"]["completion_tokens"] == 8, reply
    assert container.output("mkdir", "/cache/huggingface").returncode == 0, "the user cannot write in the cache"
    text: str = reply["choices"][0]["text"]
    print(f"The {flavor} image answers as user {USER}: {text}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, help="a program that stands in for the Dockerfiles' compile step")
    parser.add_argument("--work", type=Path, help="a folder that keeps debootstrap's tree and the images")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="spillway-images-") as scratch:
        buildah = Buildah((args.work or Path(scratch)).resolve())
        tiny.write(buildah.folder / "model")
        (buildah.folder / "model/model.safetensors").chmod(0o644)
        try:
            make_stand_ins(buildah, args.binary)
            replies = set()
            for flavor in ("cpu", "cuda"):
                buildah.build(f"spillway:{flavor}", ROOT / f"deploy/docker/Dockerfile.{flavor}", ROOT)
                replies.add(check(Container(buildah, f"spillway:{flavor}"), flavor))
            assert len(replies) == 1, replies
        finally:
            buildah("rm", "--all")


if __name__ == "__main__":
    main()
