#!/usr/bin/env python3
"""Builds a release archive for one target, and writes SHA256SUMS for all the archives beside it.

    deploy/release.py                                  # for this machine
    deploy/release.py --target x86_64-pc-windows-gnu   # needs `rustup target add` and MinGW
    deploy/release.py --features hip                   # needs ROCm

The GPU kernels take about 13 CPU-minutes to compile and are the same for every target, so make them once with
--only-kernels and pass them on with --kernels.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import time
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Old on purpose: a driver loads PTX only from a compiler that is no newer than itself.
NVRTC = "nvidia-cuda-nvrtc-cu12==12.1.105"
Files = dict[str, bytes]


def run(*command: object, **variables: object) -> str:
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout


def refuse_native_code() -> None:
    """The kernels choose their instructions as they run. A flag would fix them to those of the machine that builds."""
    for name, value in os.environ.items():
        if re.search("RUSTFLAGS|CFLAGS", name) and re.search(r"target-cpu|-march|-mavx|\+(avx|fma|bmi|sse4)", value):
            sys.exit(f"error: {name}={value} would build a program that other CPUs cannot run; unset it")


def build_kernels(bundle: Path) -> Path:
    tools = ROOT / "target/release-tools"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", "--target", tools, NVRTC)
    bundle.parent.mkdir(parents=True, exist_ok=True)
    example = ("--locked", "--package", "spillway-kernels", "--example", "bundle")
    run("cargo", "run", *example, "--", bundle, LD_LIBRARY_PATH=tools / "nvidia/cuda_nvrtc/lib")
    return bundle


def build(target: str, features: str, kernels: Path) -> Path:
    flags = ("--release", "--locked", "--target", target, "--features", features)
    # The TLS library brings its assembly for Windows ready made, which saves installing NASM.
    variables = {"SPILLWAY_KERNEL_BUNDLE": kernels, "AWS_LC_SYS_PREBUILT_NASM": 1}
    messages = run("cargo", "build", *flags, "--message-format", "json-render-diagnostics", **variables)
    (program,) = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))
    return Path(program)


def check_program(program: bytes, target: str, most_glibc: str | None) -> None:
    windows = "windows" in target
    if not program.startswith(b"MZ" if windows else b"\x7fELF"):
        sys.exit(f"error: the binary is not a program for {target}")
    versions = re.findall(rb"(?<=\0)GLIBC_(\d+)\.(\d+)[.\d]*(?=\0)", program)
    if needed := max(((int(major), int(minor)) for major, minor in versions), default=None):
        print(f"the program needs glibc {needed[0]}.{needed[1]}")
        if most_glibc and needed > tuple(map(int, most_glibc.split("."))):
            sys.exit(f"error: it is to run on glibc {most_glibc}, so build it on a system that has no newer one")


def notices(target: str, features: str) -> bytes:
    """The licences of the libraries within the program, which ask to be passed on with it."""
    tree = ("--edges", "normal,no-proc-macro", "--prefix", "none", "--target", target, "--features", features)
    linked = {tuple(line.split()[:2]) for line in run("cargo", "tree", "--locked", *tree).splitlines()}
    metadata = ("--format-version", 1, "--filter-platform", target, "--features", features)
    users: dict[str, list[str]] = {}
    for package in json.loads(run("cargo", "metadata", "--locked", *metadata))["packages"]:
        if package["source"] and (package["name"], "v" + package["version"]) in linked:
            folder = Path(package["manifest_path"]).parent
            files = [file for file in sorted(folder.iterdir()) if re.match("(?i)licen[cs]e|copying|notice", file.name)]
            texts = [file.read_text(errors="replace").strip() for file in files if file.is_file()]
            for text in texts or [f"Licensed under {package['license']}."]:
                users.setdefault(text, []).append(f"{package['name']} {package['version']}")
    return "".join(f"{'=' * 80}\n{', '.join(names)}\n\n{text}\n\n" for text, names in users.items()).encode()


def pack(archive: Path, files: Files, program: str) -> None:
    """The same files always make the same bytes."""
    when = int(os.environ.get("SOURCE_DATE_EPOCH") or run("git", "log", "-1", "--format=%ct"))
    with archive.open("wb") as out:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(out, "w") as folder:
                for name, data in files.items():
                    folder.writestr(zipfile.ZipInfo(name, time.gmtime(when)[:6]), data, zipfile.ZIP_DEFLATED)
            return
        with gzip.GzipFile("", "wb", 6, out, when) as stream, tarfile.open(fileobj=stream, mode="w") as tar:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mtime, entry.mode = len(data), when, 0o755 if name == program else 0o644
                tar.addfile(entry, io.BytesIO(data))


def write_checksums(folder: Path) -> None:
    archives = sorted(file for file in folder.glob("spillway-*") if file.name.endswith((".tar.gz", ".zip")))
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in archives]
    (folder / "SHA256SUMS").write_text("".join(lines))


def release(args: argparse.Namespace) -> None:
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    if args.tag not in (None, f"v{version}"):
        sys.exit(f"error: the tag is {args.tag}, but Cargo.toml says {version}")
    if args.only_kernels:
        build_kernels(args.only_kernels.resolve())
        return
    target = args.target or run("rustc", "--print", "host-tuple").strip()
    if not (binary := args.binary):
        refuse_native_code()
        kernels = args.kernels.resolve(strict=True) if args.kernels else build_kernels(ROOT / "target/kernels.bundle")
        binary = build(target, args.features, kernels)
    program = binary.read_bytes()
    check_program(program, target, args.max_glibc)

    name = "-".join(filter(None, ["spillway", version, target, *args.features.split(","), args.suffix]))
    program_name, ending = ("spillway.exe", ".zip") if "windows" in target else ("spillway", ".tar.gz")
    files = {program_name: program, "THIRD-PARTY-NOTICES.txt": notices(target, args.features)}
    for file in [ROOT / "LICENSE", ROOT / "README.md", *sorted((ROOT / "docs").glob("*.*"))]:
        files[file.relative_to(ROOT).as_posix()] = file.read_bytes()
    if "linux" in target:
        files["spillway.service"] = (ROOT / "deploy/systemd/spillway.service").read_bytes()
    args.out.mkdir(parents=True, exist_ok=True)
    archive = args.out / (name + ending)
    pack(archive, {f"{name}/{path}": data for path, data in files.items()}, f"{name}/{program_name}")
    write_checksums(args.out)
    print(archive)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", help="a Rust target (default: this machine's)")
    parser.add_argument("--features", default="", help="Cargo features, which become part of the archive's name")
    parser.add_argument("--suffix", help="a last part for the archive's name, such as rocm7")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the archive's folder (default: dist)")
    parser.add_argument("--max-glibc", metavar="VERSION", help="fail if the program needs a newer one")
    parser.add_argument("--tag", help="fail unless this is v and the version in Cargo.toml")
    ready = parser.add_mutually_exclusive_group()
    ready.add_argument("--only-kernels", type=Path, metavar="FILE", help="compile the GPU kernels to FILE, and stop")
    ready.add_argument("--kernels", type=Path, metavar="FILE", help="embed these, made from the same commit")
    ready.add_argument("--binary", type=Path, metavar="FILE", help="pack this program, and build nothing")
    try:
        release(parser.parse_args())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
