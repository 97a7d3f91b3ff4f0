"""Files from pinned Python packages that are never installed. They are fetched once, into the environment."""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path


def unpacked(name: str, pin: str, sha256: str, root: str, parts: tuple[str, ...] = ("",), flags: str = "") -> Path:
    """The folder `name`, with those of the package's files under `root` that start with one of `parts`.

    `flags` are pip's. The name must change with the other arguments.
    """
    home = Path(sys.prefix, name)
    if home.exists():
        return home
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        requirement, download, files = (Path(scratch, part) for part in ("pin.txt", "download", "files"))
        requirement.write_text(f"{pin} --hash=sha256:{sha256}")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *flags.split()]
        # pip reads a source package's metadata, for which scikit-build would otherwise want CMake.
        no_cmake = os.environ | {"SKBUILD_WHEEL_CMAKE": "false"}
        subprocess.run([*command, "-d", download, "-r", requirement], check=True, env=no_cmake)
        (package,), starts = download.iterdir(), tuple(root + part for part in parts)
        if package.suffix == ".whl":
            with zipfile.ZipFile(package) as wheel:
                wheel.extractall(files, [member for member in wheel.namelist() if member.startswith(starts)])
        else:
            with tarfile.open(package) as archive:
                archive.extractall(files, (it for it in archive if it.name.startswith(starts)), filter="data")
        # Another test process may have been quicker.
        if not home.exists():
            (files / root).rename(home)
    return home
