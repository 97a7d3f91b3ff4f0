"""FreeToken's own FTW writer and loader, run on the CPU from its wheel, without its dependencies.

Its GPU libraries are replaced by blanks, which converting and loading never call. Two versions cannot share a process,
so each use is a fork of this one, which has imported torch already.
"""

import importlib.abc
import importlib.machinery
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import packages

# The first adds 1 to Qwen3.5's norms and keeps NVFP4's global scales in float16. The second does neither.
OLD, NEW = "0.1.2", "0.2.1"
SHA256 = {
    OLD: "a1b62c2c8a5770f964b4b7496ac3e6d47dfd0c87cd37b3b61736e3048116ccfc",
    NEW: "6a837cd00f177a071c5e41091c0143d51ee97d44ee8ca656a8ea79151bf2fa55",
}
ABSENT = ("triton", "flashlib", "tvm_ffi", "einops", "zmq", "msgpack", "PIL")


def home(version: str) -> Path:
    # Only its Python files are used, so one wheel serves on every machine.
    wheel = "--only-binary :all: --platform manylinux_2_27_x86_64 --python-version 3.11"
    return packages.unpacked(f"freetoken-{version}", f"freetoken=={version}", SHA256[version], "", flags=wheel)


class Blanks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the libraries that are absent, but only where FreeToken imports them."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        wanted = name.partition(".")[0] in ABSENT and frame.f_globals["__name__"].startswith("freetoken")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec: Any) -> Any:
        blank = mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name, __version__="3.6.0")
        for runtime in (blank, blank.runtime):
            runtime.driver.active.get_current_target().backend = "cpu"
        return blank

    def exec_module(self, module: Any) -> None:
        pass


def enter(folder: Path) -> None:
    os.environ.update(FREETOKEN_SKIP_BANK_PIN="1", TQDM_DISABLE="1")
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, Blanks())
    torch.set_num_threads(1)
    torch.cuda.set_device = lambda device: None
    torch.cuda.is_available = lambda: False


def process(version: str) -> ProcessPoolExecutor:
    """A process to submit `convert` and `load` to."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), enter, (home(version),))


def of(name: str) -> Callable[..., Any]:
    module, _, attribute = f"freetoken.{name}".rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def convert(source: Path, out: Path, **options: Any) -> None:
    """What `ft checkpoint` does."""
    of("checkpoint.convert.convert_checkpoint")(str(source), str(out), device="cpu", **options)


def load(folder: Path) -> None:
    """Loads a folder as the engine does, which fails for any tensor that is missing, spare or of another shape."""
    one = of("distributed.DistributedInfo")(0, 1)
    if not of("distributed.try_get_tp_info")():
        of("distributed.set_tp_info")(rank=0, size=1)
    cpu, path = torch.device("cpu"), str(folder)
    of("layers.set_rope_device")(cpu)
    config = of("engine.config.EngineConfig")(path, one, torch.bfloat16, moe_strategy="offload")
    model = of("engine.engine._meta_model")(config, "gpu")
    weights = of("models.weight.load_weight")(path, cpu)
    model.load_state_dict(
        of("engine.engine._materialize_loaded_weight_state_dict")(model.state_dict(), weights, device=cpu)
    )
    if arguments := getattr(config.model_config, "qwen4_args", None):
        of("models.qwen4_exp.weight.load_ple_table")(path, arguments, pin=False)
    if config.model_config.is_moe:
        method = of("engine.engine.shared_offload_method")(model)
        banks = of("moe.expert_banks.load_expert_banks")(path, config.model_config, method=method, device=cpu)
        found = {role: {(bank.shape[1:], bank.dtype) for bank in layers} for role, layers in banks.sources.items()}
        wanted = {role: {(bank.shape, bank.dtype)} for role, bank in method.layout().items()}
        assert banks.kind == method.kind and found == wanted, (found, wanted)
