"""Checks that `inspect` and `convert` treat a model on the hub as they treat a local copy."""

import json

from harness import run
from mock_hub import MODEL, Hub, read_folder


def inspect(hub, model, *flags, **more):
    return offer(hub, "inspect", model, *flags, "--json", "--vram", "8GiB", "--ram", "8GiB", **more)


def offer(hub, *arguments, **more):
    """Runs a command with the hub at hand."""
    result = run(*arguments, env=hub.variables(hub.scratch) | {"TMPDIR": str(hub.scratch)} | more)
    assert not list(hub.scratch.iterdir())
    return result


def assert_as_for_a_copy(hub, model, **env):
    remote, local = inspect(hub, model, **env), inspect(hub, hub.folder)
    assert remote.returncode == 0, remote.stderr
    remote, local = json.loads(remote.stdout), json.loads(local.stdout)
    assert "only its headers" in remote["warnings"][0]
    assert remote | {"warnings": None} == local | {"model": model, "warnings": None}


def check_hub_id(folder, scratch):
    """A folder on the hub converts as it does here, and a second time from the cache alone."""
    with Hub(read_folder(folder) | {"README.md": b"unused"}) as hub:
        env = hub.variables(scratch / "home")
        flags = ("--format", "bf16", "--no-verify")
        runs = {"local": (folder, env), "fetched": (MODEL, env), "cached": (MODEL, env | {"HF_HUB_OFFLINE": "1"})}
        done = [
            run("convert", "--model", it, "--out", scratch / out, *flags, env=env) for out, (it, env) in runs.items()
        ]
    assert [it.returncode for it in done] == [0, 0, 0], [it.stderr for it in done]
    assert len({(scratch / out / "model.safetensors").read_bytes() for out in runs}) == 1
    assert "README.md" not in hub.downloaded()
