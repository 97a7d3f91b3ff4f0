"""The release script packs what other tools can verify and unpack, and refuses what would not run elsewhere."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness import ROOT

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-gnu"
SMALL = shutil.which("true")


def release(out, *flags, **variables):
    command = [sys.executable, ROOT / "deploy/release.py", "--out", out, "--target", LINUX, *flags]
    env = os.environ | {"SOURCE_DATE_EPOCH": "1800000000"} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_archives_verify_unpack_and_come_out_the_same_twice(tmp_path):
    (tmp_path / "a.exe").write_bytes(b"MZ program")
    sums = []
    for flags in [("--binary", SMALL), ("--binary", tmp_path / "a.exe", "--target", WINDOWS), ("--binary", SMALL)]:
        done = release(tmp_path, *flags)
        assert done.returncode == 0, done.stderr
        sums.append((tmp_path / "SHA256SUMS").read_text().splitlines())
    assert len(sums[1]) == 2 and sums[1] == sums[2]
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=tmp_path, check=True)

    subprocess.run(["tar", "xf", *tmp_path.glob("*.tar.gz")], cwd=tmp_path, check=True)
    (folder,) = tmp_path.glob(f"spillway-*-{LINUX}")
    subprocess.run([folder / "spillway"], check=True)
    assert (folder / "docs/install.md").is_file() and (folder / "LICENSE").is_file()
    notices = (folder / "THIRD-PARTY-NOTICES.txt").read_text()
    assert "tokio 1." in notices and "proptest" not in notices
    with zipfile.ZipFile(*tmp_path.glob("*.zip")) as archive:
        assert archive.read(folder.name.replace(LINUX, WINDOWS) + "/spillway.exe") == b"MZ program"


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (("--binary", SMALL, "--max-glibc", "2.1"), {}, "glibc 2.1"),
        (("--binary", SMALL, "--target", WINDOWS), {}, f"not a program for {WINDOWS}"),
        (("--binary", SMALL, "--tag", "v99.0.0"), {}, "Cargo.toml says"),
        (("--binary", "absent"), {}, "absent"),
        (("--kernels", "absent"), {"RUSTFLAGS": "-C target-cpu=native"}, "other CPUs cannot run"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, flags, variables, words):
    done = release(tmp_path, *flags, **variables)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert not list(tmp_path.iterdir())
