"""`spillway doctor` ends with a report, whatever is missing or faulty."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import run, serve

OPS = {"embed", "norm", "linear", "feed", "attention", "gated-delta", "experts", "sample"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def doctor(*flags, env=NO_GPU, code=0):
    result = run("doctor", "--json", *flags, env=env)
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def with_driver(folder, functions):
    """The variables under which a library of these functions stands in for NVIDIA's driver."""
    source = f'#include <unistd.h>\nextern "C" {{ {functions} }}'
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libcuda.so"]
    subprocess.run(command, input=source.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def test_the_machine_and_a_kernel_for_every_op_are_reported():
    report = doctor()
    assert report["version"] in run("--version").stdout and {"OS", "CUDA driver", "NVRTC"} <= set(report["system"])
    (cpu,) = report["devices"]
    assert (cpu["device"], cpu["status"]) == ("cpu", "ok")
    assert {kernel["op"] for kernel in cpu["kernels"] if kernel["chosen"]} == OPS
    if sys.platform == "linux":
        assert f"{report['host_memory']['total'] // 1024} kB" in Path("/proc/meminfo").read_text().splitlines()[0]
        assert ("avx2" in report["system"]["CPU features"].split()) == (" avx2 " in Path("/proc/cpuinfo").read_text())


def test_tuning_needs_no_gpu_and_leaves_the_cpus_kernels_alone(tmp_path):
    report = doctor("--tune", env=NO_GPU | {"XDG_CACHE_HOME": str(tmp_path), "SPILLWAY_NVRTC": "off"})
    assert report["devices"][0]["status"] == "ok" and not list(tmp_path.iterdir())
    assert "turned off" in report["system"]["NVRTC"] and "embedded kernels" in report["system"]


def test_the_report_says_why_kernels_lost_and_holds_nothing_private(smollm2, tmp_path):
    (tmp_path / "模型").symlink_to(smollm2)
    env = {"HOME": str(tmp_path), "HF_TOKEN": "hf_sesame", "SPILLWAY_API_KEY": "sesame"}
    flags = ("--model", tmp_path / "模型", "--device", "cpu,hip:0", "--disable-kernels", "cpu.norm.*")
    result = run("doctor", *flags, "--inject-fault", "wrong:cpu.feed.*", env=env)
    assert result.returncode == 1 and "no device can serve" in result.stderr
    for words in ("~/模型", "llama", "cpu.linear.bf16.", "portable: disabled", "portable: wrong numbers", "no HIP"):
        assert words in result.stdout, result.stdout
    assert not any(private in result.stdout for private in (str(tmp_path), "sesame", "\x1b"))


def test_a_broken_model_is_reported_with_all_the_rest(tmp_path):
    (tmp_path / "config.json").write_text("{")
    report = doctor("--model", tmp_path, env=NO_GPU | {"HOME": str(tmp_path)}, code=1)
    assert report["model"]["error"].startswith("~/config.json: malformed JSON")
    assert report["devices"][0]["status"] == "ok"


def test_a_kernel_that_crashes_is_named():
    (cpu,) = doctor("--device", "cpu", "--inject-fault", "segfault:cpu.embed.*", code=1)["devices"]
    assert "cpu.embed.bf16.portable crashed with SIGSEGV" in cpu["reason"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return 999;", "does not start"),
        ("return *(volatile int*)8;", "crashed with SIGSEGV"),
        ("for (;;) pause();", "hung for 3 s"),
    ],
    ids=["failing", "crashing", "hanging"],
)
def test_a_broken_driver_is_named_and_the_cpu_is_still_examined(tmp_path, body, reason):
    env = with_driver(tmp_path, f"int cuInit(unsigned) {{ {body} }}")
    cpu, gpu = doctor("--kernel-timeout", 3, env=env)["devices"]
    assert (cpu["status"], gpu["device"], gpu["status"]) == ("ok", "cuda:0", "unavailable")
    assert reason in gpu["reason"]


def test_a_status_of_a_newer_cuda_is_named_by_the_driver(tmp_path):
    functions = """
        int cuInit(unsigned) { return 0; }
        int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
        int cuDeviceGetCount(int* count) { *count = 2; return 0; }
        int cuDeviceGet(int*, int ordinal) { return 917 + ordinal; }
        int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_NEW"; return status != 917; }
    """
    _, first, second = doctor(env=with_driver(tmp_path, functions))["devices"]
    assert "cuDeviceGet failed with CUDA_ERROR_NEW" in first["reason"]
    assert "cuDeviceGet failed with status 918" in second["reason"]


def test_a_driver_that_sees_no_card_degrades_auto_unless_the_cards_were_hidden(tmp_path, smollm2, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    env = with_driver(tmp_path, "int cuInit(unsigned) { return 100; }")
    with serve("--device", "auto", model=smollm2, env=env, expect="degraded") as server:
        assert "sees no GPU" in server.health()["workers"][0]["reason"]
    with serve("--device", "auto", model=smollm2, env=env | NO_GPU, expect="ok") as server:
        assert server.health()["workers"][0]["device"] == "cpu"
