"""Which end-to-end tests `tests/run --quick` runs: all but the heavy ones.

A test is heavy if its file imports one of `HEAVY_MODULES`, directly or through helpers, if it uses one of
`HEAVY_FIXTURES`, or if it is marked `heavy`.
"""

import ast
import functools
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
# The reference implementations, the browser, and the helpers that run Kubernetes or download packages.
HEAVY_MODULES = {"torch", "transformers", "playwright", "kube", "packages"}
# Published models.
HEAVY_FIXTURES = {"smollm2", "granite"}


@functools.cache
def imports_anything_heavy(file: Path) -> bool:
    """Reads the source, since the import itself is slow, or fails where the module is not installed."""
    modules = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.add(node.module.partition(".")[0])
    helpers = (helper for module in modules for helper in TESTS.glob(f"*/{module}.py"))
    return bool(modules & HEAVY_MODULES) or any(map(imports_anything_heavy, helpers))


def is_quick(test: pytest.Item) -> bool:
    return not test.get_closest_marker("heavy") and HEAVY_FIXTURES.isdisjoint(getattr(test, "fixturenames", ()))
