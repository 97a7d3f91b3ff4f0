"""Published models on the CPU, against what transformers computed for them."""

import subprocess
import sys

import pytest

from harness import ROOT, serve

GOLDEN = ROOT / "tests/golden"


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "golden"), [("smollm2", "smollm2-135m"), ("granite", "granite-1b-a400m")])
def test_golden(request, model, golden):
    with serve(model=request.getfixturevalue(model), expect="ok") as server:
        command = [sys.executable, GOLDEN / "check_golden.py", str(server.port), GOLDEN / f"{golden}.json"]
        checked = subprocess.run([*command, "--streams", "2"], capture_output=True, text=True, check=False)
    print(checked.stdout)
    assert checked.returncode == 0, checked.stdout + checked.stderr
