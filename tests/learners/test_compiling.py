"""The environment variables that help to find a fault in a kernel."""

import os
import subprocess
import sys

import pytest


def run_script(folder, source, **environment):
    """Kernels read these variables as they are imported, so each case needs a process of its own."""
    script = folder / "script.py"
    script.write_text(source)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment = inherited | {"NUMBA_CACHE_DIR": str(folder / "cache")} | environment
    return subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=120)


CORNER = """
import numpy as np
from tideturn.learners.compiling import entry_kernel

@entry_kernel
def corner(table, column):
    return table[0, column]

table = np.arange(6.0).reshape(2, 3)
corner(table, 0)
"""


@pytest.mark.parametrize(
    ("variable", "table"), [("TIDETURN_CHECK_KERNELS", "table.T"), ("NUMBA_BOUNDSCHECK", "table.astype(int)")]
)
def test_type_checks_refuse_an_array_of_another_order_or_type(tmp_path, variable, table):
    error = run_script(tmp_path, f"{CORNER}corner({table}, 1)", **{variable: "1"}).stderr
    assert "corner was compiled for array(float64, 2d, C) as `table`" in error


def test_bounds_checks_do_not_load_the_usual_code(tmp_path):
    source = f"{CORNER}corner(table, 3)"  # Without checks, this reads the next line of the table.
    assert run_script(tmp_path, source).returncode == 0
    assert "IndexError" in run_script(tmp_path, source, NUMBA_BOUNDSCHECK="1").stderr
    assert run_script(tmp_path, source).returncode == 0


def test_a_linear_model_runs_as_plain_python(tmp_path):
    source = """
from tideturn import Classifier, Regressor

rows = [[1], [10], [100], [200]]
print(round(Regressor("linear").partial_fit(rows, [25, 250, 2500, 5000]).predict_one({0: 40})))
print(Classifier("linear").partial_fit(rows * 9, ["low", "low", "high", "high"] * 9).predict_one({0: 200}))
"""
    finished = run_script(tmp_path, source, NUMBA_DISABLE_JIT="1")
    assert finished.stdout.split() == ["1000", "high"], finished.stderr
