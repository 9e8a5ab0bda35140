import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("subject", "n_trials"), [("records", 3000), ("models", 600)])
def test_damaged_input_is_refused_in_bounded_memory(subject, n_trials):
    command = [sys.executable, "-m", "tests.fuzz", subject, str(n_trials)]
    n_refused = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    assert n_trials / 2 < n_refused < n_trials
