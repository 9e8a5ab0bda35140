"""VFDT (Domingos and Hulten, 2000). docs/learners/vfdt.md lists our departures from the paper."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, ClassLearner, Floats, Ints, Names, Settings, Shape, resized
from tideturn.learners.trees.describing import branch_test, describe_tree
from tideturn.learners.trees.hoeffding import NODE, NONE, Tree, new_tree, run_tree
from tideturn.learners.trees.leaves import (
    SLOT_ARRAYS,
    Leaves,
    affordable,
    new_leaves,
    refresh_slots,
    resized_leaves,
    slot_bytes,
)
from tideturn.learners.trees.splits import NO_FEATURE

_NODES_SHARE = 0.25  # Of the memory cap; leaf statistics take the rest.


class VFDTSettings(Settings, frozen=True):
    grace_period: Annotated[int, Meta(ge=1, le=10**9, description="Rows at a leaf between split attempts")] = 200
    delta: Annotated[float, Meta(gt=0, lt=1, description="Chance of choosing the wrong split")] = 1e-7
    tau: Annotated[float, Meta(ge=0, le=1, description="Gains this close, in bits, are a tie")] = 0.05
    max_megabytes: Annotated[float, Meta(gt=0, le=4096, description="Memory cap")] = 32.0


class VFDT(ClassLearner):
    """A Hoeffding tree with adaptive naive Bayes leaves. Fastest; for a concept that holds still."""

    settings_type = VFDTSettings

    def __init__(self, settings: VFDTSettings) -> None:
        super().__init__(settings)
        self.tree = new_tree(settings.grace_period, settings.delta, settings.tau)
        self.leaves, self._leaf_shape = new_leaves(), self.shape
        self.max_bytes = settings.max_megabytes * 1e6  # An ensemble sets this before each `reshape`.

    def reshape(self, shape: Shape) -> None:
        max_nodes = max(1, int(self.max_bytes * _NODES_SHARE / (NODE.itemsize + 8 * shape.n_classes)))
        for_slots = self.max_bytes * (1 - _NODES_SHARE)
        self._leaf_shape = affordable(shape, for_slots)
        max_slots = max(1, min(max_nodes, int(for_slots / (slot_bytes(self._leaf_shape) + 8))))
        if max_slots == 1:
            # A split would cost the only statistics that there are, and leave most rows with none.
            max_nodes = min(max_nodes, self._sizes()[0])
        self._shrink(max_nodes, max_slots)
        header = self.tree.header[0]
        self.shape, header["max_nodes"], header["max_slots"] = shape, max_nodes, max_slots
        self.make_room()
        refresh_slots(self.leaves, self._sizes()[1])

    def run(self, rows: Floats, labels: Ints, probabilities: Floats) -> None:
        done = 0
        while (done := run_tree(self.tree, self.leaves, rows, labels, probabilities, done)) < len(rows):
            self.make_room()

    def describe(self, names: Names) -> dict[str, Any]:
        nodes = self.tree.nodes

        def branches(index: int) -> Iterator[tuple[str, int]]:
            node = nodes[index]
            child = NONE if node["feature"] == NO_FEATURE else node["first_child"]
            while child != NONE:
                branch = nodes[child]["code"] if np.isnan(node["threshold"]) else child - node["first_child"]
                yield branch_test(names, node["feature"], node["threshold"], branch), child
                child = nodes[child]["sibling"]

        tree = describe_tree(0, branches, self.tree.class_counts.__getitem__, names)
        return {"nodes": self._sizes()[0], "tree": tree}

    def state(self) -> Arrays:
        n_nodes, n_slots = self._sizes()
        return {
            "header": self.tree.header,
            "nodes": self.tree.nodes[:n_nodes],
            "class_counts": self.tree.class_counts[:n_nodes],
            "owners": self.tree.owners[:n_slots],
            "fences": self.leaves.fences,
            **{name: getattr(self.leaves, name)[:n_slots] for name in SLOT_ARRAYS},
        }

    def restore(self, arrays: Arrays) -> None:
        self.tree.header[:] = arrays["header"]
        self.make_room()
        for name, saved in arrays.items():
            own = getattr(self.leaves if name in Leaves._fields else self.tree, name)
            # A model that was stored over its cap has statistics of more features than it now keeps.
            own[: len(saved)] = resized(saved, len(saved), *own.shape[1:])

    def _sizes(self) -> tuple[int, int]:
        header = self.tree.header[0]
        return int(header["n_nodes"]), int(header["n_slots"])

    def make_room(self) -> None:
        """Size the arrays for the present shape, and for twice what is in use."""
        header, nodes, class_counts, owners = self.tree
        n_nodes, n_slots = self._sizes()
        # The cap is 0 in a tree that was stored before its first `reshape`, which must still keep its root.
        n_nodes = min(2 * (n_nodes + 8) + 2 * sum(self.shape.n_values), max(n_nodes, int(header[0]["max_nodes"])))
        n_slots = min(2 * n_slots + 2, int(header[0]["max_slots"]))
        class_counts = resized(class_counts, n_nodes, self.shape.n_classes)
        self.tree = Tree(header, resized(nodes, n_nodes), class_counts, resized(owners, n_slots))
        self.leaves = resized_leaves(self.leaves, self._leaf_shape, n_slots)

    def _shrink(self, max_nodes: int, max_slots: int) -> None:
        """More features or classes leave room for less: give up the newest nodes and slots."""
        n_nodes, n_slots = self._sizes()
        if n_nodes <= max_nodes and n_slots <= max_slots:
            return
        nodes = self.tree.nodes[: min(n_nodes, max_nodes)]
        is_categorical = (nodes["feature"] != NO_FEATURE) & np.isnan(nodes["threshold"])
        for index in np.flatnonzero(is_categorical & (nodes["heaviest_child"] < max_nodes)):
            while nodes["first_child"][index] >= max_nodes:  # The newest branches come first, and only they go.
                nodes["first_child"][index] = self.tree.nodes["sibling"][nodes["first_child"][index]]
        last_child = nodes["first_child"] + ~np.isnan(nodes["threshold"])
        undone = (nodes["feature"] != NO_FEATURE) & (last_child >= max_nodes)
        nodes["feature"][undone] = NO_FEATURE
        kept = np.flatnonzero(self.tree.owners[:n_slots] < max_nodes)[:max_slots]
        for array in (self.tree.owners, *(getattr(self.leaves, name) for name in SLOT_ARRAYS)):
            array[: len(kept)] = array[kept]
        nodes["slot"] = NONE
        nodes["slot"][self.tree.owners[: len(kept)]] = np.arange(len(kept))
        self.tree.header["n_nodes"], self.tree.header["n_slots"] = len(nodes), len(kept)
