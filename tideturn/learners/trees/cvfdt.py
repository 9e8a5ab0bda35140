"""CVFDT (Hulten, Spencer and Domingos, 2001). docs/learners/cvfdt.md lists our departures from it."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, structs

from tideturn.learners.arithmetic import n_log_n_table
from tideturn.learners.base import Arrays, Floats, Ints, Names, Records, Settings, Shape
from tideturn.learners.binning import MISSING, Codes, bin_rows, bins_state, code_bounds, new_bins, refit, resized_bins
from tideturn.learners.fallback import ForgetfulClassifier
from tideturn.learners.trees.describing import branch_test, describe_tree
from tideturn.learners.trees.hoeffding import NONE
from tideturn.learners.trees.splits import NO_FEATURE
from tideturn.learners.trees.window_counts import Window, recount
from tideturn.learners.trees.window_nodes import HEADER, NODE, ROOT, Tree, chain, trimmed
from tideturn.learners.trees.window_steps import run_window

_WINDOW_SHARE = 0.5  # Of the memory cap; the nodes take the rest.
_ROOM_GROWTH = 4
_NODE_BYTES = np.dtype((np.void, NODE.itemsize))  # NumPy copies records field by field, which is slow.


class CVFDTSettings(Settings, frozen=True):
    window: Annotated[int, Meta(ge=1, le=10**9, description="Latest rows that the tree is kept true to")] = 3000
    check_period: Annotated[int, Meta(ge=1, le=10**15, description="Rows between checks of every split")] = 500
    growth_rows: Annotated[int, Meta(ge=0, le=10**9, description="Rows at a node between tests of alternates")] = 300
    test_rows: Annotated[int, Meta(ge=1, le=10**9, description="Rows in each test of a node's alternates")] = 200
    margin: Annotated[float, Meta(ge=0, le=1, description="Widening of its error gap that drops an alternate")] = 0.01
    grace_period: Annotated[int, Meta(ge=1, le=10**9, description="Rows at a leaf between split attempts")] = 200
    delta: Annotated[float, Meta(gt=0, lt=1, description="Chance of choosing the wrong split")] = 0.01
    tau: Annotated[float, Meta(ge=0, le=1, description="Gains this close, in bits, are a tie")] = 0.05
    bins: Annotated[int, Meta(ge=2, le=256, description="Bins for each numeric feature")] = 16
    naive_bayes: Annotated[bool, Meta(description="Whether leaves may predict by naive Bayes")] = True
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap")] = 32.0


_KERNEL_SETTINGS = np.dtype([(field.name, type(field.default)) for field in structs.fields(CVFDTSettings)], align=True)


class CVFDT(ForgetfulClassifier):
    """A Hoeffding tree of the latest rows, which regrows outdated branches. For a concept that drifts."""

    settings_type = CVFDTSettings
    most_values = 2**15

    def __init__(self, settings: CVFDTSettings) -> None:
        super().__init__(settings, settings.window, settings.max_megabytes)
        self._kernel_settings = np.array([structs.astuple(settings)], _KERNEL_SETTINGS)
        self.bins = new_bins(settings.bins)
        self.window = _new_window(np.zeros((1, 0)), np.zeros((1, 0), np.int16), np.zeros(1, np.int16), [], 0)
        self.tree = _new_tree(np.zeros(1, HEADER), np.zeros(1, NODE), 1, self.shape, 0)
        header, root = self.tree.header[0], self.tree.nodes[ROOT]
        header["n_nodes"], header["n_slots"], header["next_id"], header["first_free"] = 1, 1, 1, NONE
        root["feature"] = NO_FEATURE
        root["first_child"] = root["heaviest_child"] = root["first_alternate"] = root["sibling"] = NONE

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.shape, self.bins = shape, resized_bins(self.bins, shape)
        bounds, budget = code_bounds(self.bins, shape), self.own_bytes
        n_cells = sum(bounds) + len(bounds)
        row_bytes, node_bytes = 10 * len(bounds) + 10, NODE.itemsize + 16 + 4 * shape.n_classes * (n_cells + 1)
        self._resize_window(max(1, min(self.settings.window, int(budget * _WINDOW_SHARE / row_bytes))), bounds)
        self._resize_tree(self._nodes(), max(1, int(budget * (1 - _WINDOW_SHARE) / node_bytes)))
        recount(self.tree, self.window)

    def _run_fresh(self, rows: Floats, labels: Ints, probabilities: Floats, memos: Floats) -> None:
        done = 0
        while done < len(rows):
            done, due = run_window(
                self.tree, self.window, self.bins, self._kernel_settings, rows, labels, probabilities, done
            )
            if due and len(refit(self.bins)):
                self._recount()
            elif not due and done < len(rows):
                self._resize_tree(self._nodes(), self.tree.max_nodes)
                recount(self.tree, self.window)

    def describe(self, names: Names) -> dict[str, Any]:
        nodes, header = self.tree.nodes, self.tree.header[0]

        def branches(index: int) -> list[tuple[str, int]]:
            node = nodes[index]
            return [
                (branch_test(names, node["feature"], node["threshold"], nodes[child]["branch"]), child)
                for child in chain(nodes, node["first_child"])
            ]

        alternates, places = [], [("", ROOT)]
        for place, index in places:
            places.extend((f"{place} and {test}" if place else test, child) for test, child in branches(index))
            for alternate in nodes[chain(nodes, nodes[index]["first_alternate"])]:
                feature, age = names.features[alternate["feature"]], int(header["clock"] - alternate["first_row"])
                alternates.append({"under": place or "all rows", "splits_on": feature, "rows_ago": age})
        return {
            "window": self._held(),
            "nodes": len(places),
            **{f"alternates_{fate}": int(header[fate]) for fate in ("started", "promoted", "dropped")},
            "tree": describe_tree(ROOT, branches, lambda index: self.tree.class_counts[index].astype(float), names),
            "alternates": alternates,
        }

    def state(self) -> Arrays:
        """Codes and counts are left out: they follow from the window."""
        return {
            "header": self.tree.header,
            "nodes": self._nodes(),
            "rows": self.window.rows[: self._held()],
            "labels": self.window.labels[: self._held()],
            **bins_state(self.bins),
            **super().state(),
        }

    def restore(self, arrays: Arrays) -> None:
        self.tree.header[:] = arrays["header"]
        self._resize_tree(arrays["nodes"].astype(NODE), self.tree.max_nodes)
        for name, array in self.state().items():
            array[:] = arrays[name]
        self._recount()

    def _nodes(self) -> Records:
        return self.tree.nodes[: self.tree.header[0]["n_slots"]]

    def _held(self) -> int:
        return min(int(self.tree.header[0]["clock"]), len(self.window.rows))

    def _recount(self) -> None:
        held = self._held()
        bin_rows(self.bins, self.window.rows[:held], self.window.codes[:held])
        recount(self.tree, self.window)

    def _resize_window(self, length: int, bounds: list[int]) -> None:
        """More features leave room for fewer rows, and the oldest go. More classes or categories move no row."""
        old, clock = self.window, int(self.tree.header[0]["clock"])
        rows, codes, labels = old.rows, old.codes, old.labels
        if rows.shape != (size := (length, len(bounds))):
            rows, codes, labels = np.empty(size), np.empty(size, np.int16), np.empty(length, np.int16)
            if clock:
                numbers, known = np.arange(max(0, clock - length), clock), old.rows.shape[1]
                places, old_places = numbers % length, numbers % len(old.rows)
                rows[: len(numbers)], codes[: len(numbers)] = np.nan, MISSING
                rows[places, :known], codes[places, :known] = old.rows[old_places], old.codes[old_places]
                labels[places] = old.labels[old_places]
        self.window = _new_window(rows, codes, labels, bounds, self.shape.n_classes)

    def _resize_tree(self, nodes: Records, max_nodes: int) -> None:
        """A recount must follow."""
        header = self.tree.header
        if len(nodes) > max_nodes:
            nodes = trimmed(nodes, max_nodes)
            header["n_nodes"], header["n_slots"], header["first_free"] = len(nodes), len(nodes), NONE
        self.tree = _new_tree(header, nodes, max_nodes, self.shape, len(self.window.cell_rows))


def _new_tree(header: Records, nodes: Records, max_nodes: int, shape: Shape, n_cells: int) -> Tree:
    """These nodes and room for more. Nothing is cleared: `add_node` and `recount` clear the slots that are used."""
    # At most, in one row, a node starts an alternate and gains a leaf, which splits and starts one too.
    spread = 3 * max([2, *shape.n_values]) + 4
    n_slots = min(max_nodes, _ROOM_GROWTH * len(nodes) * spread)
    room = np.empty(n_slots, _NODE_BYTES)
    room[: len(nodes)] = nodes.view(_NODE_BYTES)
    return Tree(
        header=header,
        nodes=room.view(NODE),
        class_counts=np.empty((n_slots, shape.n_classes), np.int32),
        counts=np.empty((n_slots, n_cells, shape.n_classes), np.int32),
        reached=np.empty(n_slots, np.int64),
        pending=np.empty(n_slots, np.int64),
        max_nodes=max_nodes,
        safe_nodes=max_nodes if n_slots == max_nodes else n_slots // spread,
    )


def _new_window(rows: Floats, codes: Codes, labels: Codes, bounds: list[int], n_classes: int) -> Window:
    return Window(
        rows=rows,
        codes=codes,
        labels=labels,
        cell_rows=np.zeros(sum(bounds) + len(bounds), np.int32),
        first_cells=np.array([1, *(bound + 1 for bound in bounds)]).cumsum(),
        n_log_n=n_log_n_table(1 + len(rows)),
        row_codes=np.zeros(len(bounds), np.int16),
        cells=np.zeros((len(bounds), 3), np.uint32),
        priors=np.zeros(len(bounds)),
        table=np.zeros((max(bounds, default=0), n_classes)),
        by_class=np.zeros((3, n_classes)),
    )
