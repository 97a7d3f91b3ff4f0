"""The device that tests of a model's numbers run on.

SPILLWAY_TEST_DEVICE picks it (default `cpu`), and SPILLWAY_TEST_FLAGS adds flags such as `--moe-strategy cpu`.
"""

import os
import shlex

DEVICE = os.environ.get("SPILLWAY_TEST_DEVICE", "cpu")
FLAGS = ["--device", DEVICE, *shlex.split(os.environ.get("SPILLWAY_TEST_FLAGS", ""))]
# The allowed mean error, as a multiple of that of transformers' own bfloat16 run. A GPU rounds activations to
# bfloat16 too, and gets check_golden.py's allowance. The CPU keeps them in float32.
ALLOWANCE = 0.1 if DEVICE == "cpu" else 2.0
# The CPU's is also bounded outright, where that run is a poor one.
MAX_ERROR = 0.02 if DEVICE == "cpu" else float("inf")
