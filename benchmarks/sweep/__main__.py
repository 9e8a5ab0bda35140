"""Prints a table for each interface. A cell is our speed over the fastest peer's."""

import argparse
import contextlib

from benchmarks.sweep import commands, in_python
from benchmarks.sweep.on_topics import Topics
from benchmarks.sweep.rivals import RIVALS
from benchmarks.sweep.shapes import SHAPES
from benchmarks.timing import print_row

CELLS = {"row": in_python.row, "batch": in_python.batch, "command": commands.command}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="*", default=[*CELLS, "topic"])
    parser.add_argument("--learners", nargs="+", help="such as vfdt or regression.knn")
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--rates", action="store_true", help="also show both sides' rows a second")
    options = parser.parse_args()
    for interface in options.interfaces:
        print()
        print_row(interface.title(), *options.shapes, heading=True)
        with Topics() if interface == "topic" else contextlib.nullcontext() as topics:
            for task, learner in RIVALS:
                title = learner if task != "regression" else f"{task}.{learner}"
                if options.learners and title not in options.learners:
                    continue
                shapes = [SHAPES[n] for n in options.shapes if task == "classification" or SHAPES[n].n_classes == 2]
                rates = (
                    topics.measure(task, learner, shapes)
                    if topics
                    else [CELLS[interface](task, learner, s) for s in shapes]
                )
                cells = {shape: cell(*pair, options.rates) for shape, pair in zip(shapes, rates, strict=True)}
                print_row(f"`{title}`", *(cells.get(SHAPES[name], "") for name in options.shapes))


def cell(ours, theirs, with_rates):
    ratio = ours / theirs
    text = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1 else f"**{ratio:.2g}**"
    return text + f" ({ours:,.0f}/{theirs:,.0f})" * with_rates


if __name__ == "__main__":
    main()
