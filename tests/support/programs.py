"""Finds the programs that tests need. Run by itself, it says which are missing and how to get them.

subprocess.run([programs.find("promtool"), "check", "rules", file], check=True)
"""

import os
import shutil
import sys
from pathlib import Path

INSTALLED = Path(__file__).resolve().parents[2] / ".venv/programs"
# The pinned versions that tests/install-programs fetched come first.
SEARCH_PATH = os.pathsep.join(
    map(
        str, [INSTALLED / "conda/bin", INSTALLED / "debian", *os.get_exec_path(), "/usr/sbin", INSTALLED.parent / "bin"]
    )
)
SOURCES = {
    "kube-apiserver": "conda-forge's kubernetes-server",
    "kubectl": "conda-forge's kubernetes-client",
    "etcd": "conda-forge's etcd",
    "helm": "conda-forge's kubernetes-helm",
    "docker-compose": "conda-forge's docker-compose",
    "nginx": "Debian's nginx",
    "promtool": "Debian's prometheus",
    "prometheus": "Debian's prometheus",
    "chromium": "Debian's chromium",
}


def remedy(name: str) -> str:
    source = SOURCES.get(name, "it")
    return f"{name} is missing: install {source} so that it is on PATH"


def find(name: str) -> str:
    """The program's path. A missing program fails the test that asks for it."""
    if path := shutil.which(name, path=SEARCH_PATH):
        return path
    raise FileNotFoundError(f"{remedy(name)}, or run tests/install-programs where micromamba and apt-get work")


if __name__ == "__main__":
    for program in SOURCES:
        if not shutil.which(program, path=SEARCH_PATH):
            print(f"warning: {remedy(program)}, or the tests that need it will fail", file=sys.stderr)
