"""Fixtures that all tests share, and the `--quick` option."""

import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

import harness
import quick
from mock_hub import Hub


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """SmolLM2-135M-Instruct's folder."""
    return harness.hub_folder(harness.SMOLLM2)


@pytest.fixture(scope="session")
def granite() -> Path:
    """The default model's folder."""
    return harness.hub_folder(harness.GRANITE)


@pytest.fixture(scope="module")
def server(smollm2: Path) -> Iterator[harness.Server]:
    """One server of SmolLM2 on the CPU for all of a module's tests, which must leave it as they found it."""
    with harness.serve("--served-model-name", harness.SMOLLM2, model=smollm2) as server:
        yield server


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[Hub]:
    """A mock hub that serves whatever the test writes to `hub.folder`."""
    with Hub(tmp_path / "model") as hub:
        hub.folder, hub.scratch = hub.files, tmp_path / "scratch"
        hub.scratch.mkdir()
        yield hub


def pytest_configure() -> None:
    """Under `nohup`, children would ignore SIGHUP too. A handler is not inherited."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="leave out what support/quick.py calls heavy")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    is_test_file = collection_path.match("test_*.py")
    return True if config.option.quick and is_test_file and quick.imports_anything_heavy(collection_path) else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if not quick.is_quick(item)])
        items[:] = filter(quick.is_quick, items)
