"""Whole processes, each run to its end: a million rows beside the peers, starting up, and growth with the rows."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks import river_peers, timing

OURS = [sys.executable, "-m", "tideturn"]


def measured(command, repeat_seconds=4, environment=None):
    """The least wall time, and the peak megabytes."""
    times = []
    while not times or sum(times) < repeat_seconds:
        started = time.monotonic()
        child = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, command
        times.append(time.monotonic() - started)
    return min(times), usage.ru_maxrss / 1e3


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = {n_rows: Path(folder, f"{n_rows}.csv") for n_rows in (1000, 1_000_000, 10_000_000)}
        for n_rows, path in files.items():
            with path.open("wb") as file:
                subprocess.run(
                    [*OURS, "generate", "hyperplane", "--seed", "7", "--rows", str(n_rows)], stdout=file, check=True
                )

        def evaluate(n_rows, learner="vfdt", verb="evaluate"):
            return [*OURS, verb, files[n_rows], "--target", "label", "--learner", learner]

        def show(name, command, **options):
            seconds, megabytes = measured(command, **options)
            timing.print_row(name, f"{seconds:.2f}", f"{megabytes:.0f}")

        timing.print_row("Whole process", "Seconds", "Peak MB", heading=True)
        timing.print_row("`--help`", f"{measured([*OURS, '--help'])[0]:.2f}", "")  # Its peak would be this process's.
        for learner, verb in (("vfdt", "evaluate"), ("auto", "evaluate"), ("clustream", "cluster")):
            empty = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, learner))}
            show(
                f"`{learner}`, 1,000 rows, first run",
                evaluate(1000, learner, verb),
                repeat_seconds=0,
                environment=empty,
            )
            show(f"`{learner}`, 1,000 rows", evaluate(1000, learner, verb), environment=empty)
        show("`vfdt`, a million rows", evaluate(1_000_000))
        show("`vfdt`, ten million rows", evaluate(10_000_000))
        show("A River script, a million rows", [sys.executable, river_peers.__file__, "tree", files[1_000_000], "inf"])
        frame, arff = pd.read_csv(files[1_000_000]), Path(folder, "rows.arff")
        timing.write_arff(arff, frame.drop(columns="label"), frame["label"])
        task = f"EvaluatePrequential -l trees.HoeffdingTree -s (ArffFileStream -f {arff}) -f 1000000"
        show(
            "MOA's command line, a million rows",
            ["java", "-cp", timing.moa_jar(), "moa.DoTask", task],
            repeat_seconds=8,
        )


if __name__ == "__main__":
    main()
