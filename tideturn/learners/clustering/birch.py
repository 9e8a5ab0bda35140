"""BIRCH (Zhang, Ramakrishnan and Livny, 1996): a CF-tree that is rebuilt, coarser, whenever it outgrows its cap."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Names, Shape, resized
from tideturn.learners.clustering.base import ClusterLearner, ClusterSettings
from tideturn.learners.clustering.cf_tree import (
    HEIGHT,
    LEAF_ENTRY,
    N_ENTRIES,
    Tree,
    closest_pair_sizes,
    insert_entries,
    insert_points,
    new_tree,
)
from tideturn.learners.clustering.summaries import (
    Summaries,
    joined,
    new_summaries,
    of_points,
    resized_summaries,
    restored,
    selected,
)

_LEAST_GROWTH = 1.1
_LEAST_THRESHOLD = 1e-150
_OUTLIER_WEIGHT = 0.25  # Of the average entry's.
_FIRST_NODES = 8


class BirchSettings(ClusterSettings, frozen=True):
    max_entries: Annotated[int, Meta(ge=2, le=100_000, description="Most leaf entries")] = 250
    threshold: Annotated[float, Meta(ge=0, description="Greatest size of a leaf entry, until a rebuild")] = 0.0
    size: Annotated[Literal["diameter", "radius"], Meta(description="What the threshold bounds")] = "diameter"
    distance: Annotated[
        Literal["d0", "d1", "d2", "d3", "d4"],
        Meta(description="Between entries: Euclidean, Manhattan, average, merged diameter or added variance"),
    ] = "d0"
    branching: Annotated[int, Meta(ge=3, le=256, description="Most entries in a node")] = 16
    outlier_room: Annotated[
        float, Meta(ge=0, le=1, description="Most entries set aside as outliers, as a share of max_entries")
    ] = 0.2


class Birch(ClusterLearner):
    """BIRCH's tree of summaries. Fast, and never forgets; for clustering a whole stream or file."""

    settings_type = BirchSettings

    def __init__(self, settings: BirchSettings) -> None:
        super().__init__(settings)
        self.threshold, self.outliers = float(settings.threshold), new_summaries(0, 0)
        self.tree, self._incoming = self._empty_tree(_FIRST_NODES), of_points(np.zeros((1, 0)))

    def reshape(self, shape: Shape) -> None:
        self.shape, n_dimensions = shape, len(shape.n_values)
        self.outliers = resized_summaries(self.outliers, n_dimensions, len(self.outliers.weights))
        self._incoming = of_points(np.zeros((1, n_dimensions)))
        self._resize(len(self.tree.counts))

    def start(self, sample: Floats) -> None:
        self.learn(sample)

    def learn(self, points: Floats) -> None:
        cap = self.settings.max_entries
        while True:
            done = insert_points(self.tree, points, self._incoming, self.threshold, cap)
            if done < len(points) and self.tree.header[N_ENTRIES] <= cap:
                self._resize(2 * len(self.tree.counts))
            while self.tree.header[N_ENTRIES] > cap:
                self._rebuild()
            if done == len(points):
                return
            points = points[done:]

    def summaries(self) -> Summaries:
        return self._entries(self._in_use() & (self.tree.children == LEAF_ENTRY))

    def describe(self, names: Names) -> dict[str, Any]:
        figures = {"height": int(self.tree.header[HEIGHT]), "threshold": self.threshold}
        return super().describe(names) | figures | {"rows_set_aside": int(self.outliers.weights.sum())}

    def state(self) -> Arrays:
        tree, in_use = self.tree, self._in_use()
        links = {"children": tree.children[in_use], "counts": np.trim_zeros(tree.counts, "b"), "header": tree.header}
        outliers = {f"outlier_{name}": array for name, array in self.outliers._asdict().items()}
        return self._entries(in_use)._asdict() | links | outliers | {"threshold": np.array([self.threshold])}

    def restore(self, arrays: Arrays) -> None:
        tree = self.tree = self._empty_tree(len(arrays["counts"]) + _FIRST_NODES)
        tree.counts[: len(arrays["counts"])], tree.header[:] = arrays["counts"], arrays["header"]
        nodes, slots = np.nonzero(self._in_use())
        tree.weights[nodes, slots], tree.children[nodes, slots] = arrays["weights"], arrays["children"]
        tree.means[nodes, :, slots], tree.squares[nodes, :, slots] = arrays["means"].T, arrays["squares"].T
        self.outliers = restored(arrays, "outlier_")
        self.threshold = float(arrays["threshold"][0])

    def _rebuild(self) -> None:
        sizes = np.zeros(len(self.tree.counts))
        closest_pair_sizes(self.tree, sizes)
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else _LEAST_THRESHOLD
        self.threshold = max(_LEAST_GROWTH * self.threshold, typical)

        entries = self.summaries()
        light = np.flatnonzero(entries.weights < _OUTLIER_WEIGHT * entries.weights.mean())
        self.tree = self._empty_tree(len(self.tree.counts))
        self._insert(selected(entries, np.setdiff1d(np.arange(len(entries.weights)), light)), may_add=True)

        doubtful = joined(self.outliers, selected(entries, light))
        doubtful = selected(doubtful, np.argsort(doubtful.weights, kind="stable"))
        self._insert(doubtful, may_add=False)
        left = np.flatnonzero(doubtful.weights)
        room = int(self.settings.outlier_room * self.settings.max_entries)
        self.outliers = selected(doubtful, left[:room])
        self._insert(selected(doubtful, left[room:]), may_add=True)

    def _insert(self, entries: Summaries, *, may_add: bool) -> None:
        while not insert_entries(self.tree, entries, self.threshold, may_add):
            self._resize(2 * len(self.tree.counts))

    def _empty_tree(self, n_nodes: int) -> Tree:
        settings = self.settings
        header = np.array([0, 1, 0, 1, int(settings.distance[1]), settings.size == "diameter"], np.int64)
        return new_tree(len(self.shape.n_values), n_nodes, settings.branching, header)

    def _resize(self, n_nodes: int) -> None:
        tree, n_dimensions = self.tree, len(self.shape.n_values)
        by_node = {name: resized(getattr(tree, name), n_nodes) for name in ("weights", "children", "counts", "path")}
        by_dimension = {name: resized(getattr(tree, name), n_nodes, n_dimensions) for name in ("means", "squares")}
        self.tree = tree._replace(**by_node, **by_dimension)

    def _in_use(self) -> Any:
        """[node, slot] of bool."""
        return np.arange(self.tree.children.shape[1]) < self.tree.counts[:, None]

    def _entries(self, which: Any) -> Summaries:
        nodes, slots = np.nonzero(which)
        means, squares = (array[nodes, :, slots].T.copy() for array in (self.tree.means, self.tree.squares))
        return Summaries(self.tree.weights[nodes, slots], means, squares)
