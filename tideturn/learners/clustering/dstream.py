"""D-Stream (Chen and Tu, 2007): fading densities on a grid, with dense cells joined into clusters."""

import math
import warnings
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape, resized
from tideturn.learners.clustering.base import NOISE, ClusterSettings, Grouping
from tideturn.learners.clustering.cells import COUNT, NOW, RATE, TOUCHED, Cells, count_points, new_cells
from tideturn.learners.clustering.macro import repeatably
from tideturn.learners.clustering.resolution import Recalibrating, is_out_of_scale, typical_neighbourhood
from tideturn.learners.clustering.summaries import (
    Summaries,
    faded,
    resized_summaries,
    restored,
    selected,
)
from tideturn.learners.clustering.valleys import LEAST_DENSITY, group_by_valleys

_BANDWIDTH = 0.5  # In cell widths.
_MIN_PERIOD = 256  # An inspection visits every cell, and the paper's gap is often a single row.
_OUTGROWN_RESIDUAL = 1.3

# N_CELLS is the paper's N. RESIDUAL is how far the sample lay from the gridded directions.
WIDTH, N_CELLS, RESIDUAL = range(3)


class DStreamSettings(ClusterSettings, frozen=True):
    cell_width: Annotated[float, Meta(ge=0, le=1e100, description="A cell's side; 0 measures it")] = 0.0
    directions: Annotated[int, Meta(ge=1, le=32, description="Most directions that the grid divides")] = 4
    n_cells: Annotated[int, Meta(ge=0, le=10**18, description="N: the cells that share an even density; 0 chooses")] = 0
    decay: Annotated[float, Meta(gt=0, lt=1, description="Lambda: the weight that is kept per row")] = 0.9997
    dense: Annotated[float, Meta(gt=1, le=1e6, description="Cm: a dense cell's multiple of the even density")] = 3.0
    sparse: Annotated[float, Meta(gt=0, lt=1, description="Cl: a sparse cell's multiple of it")] = 0.8
    beta: Annotated[float, Meta(ge=0, description="A cell deleted at t is then spared until (1 + beta) t")] = 0.3
    delete_sporadic: Annotated[bool, Meta(description="Whether to delete cells that get few points")] = True
    max_cells: Annotated[int, Meta(ge=8, le=4000, description="Most cells that are stored")] = 1000
    adjacency: Annotated[Literal["valleys", "faces"], Meta(description="What links cells; faces is the paper's")] = (
        "valleys"
    )

    def __post_init__(self) -> None:
        if 0 < self.n_cells <= self.dense:
            raise ValueError(f"n_cells must be over dense, which is {self.dense:g}, not {self.n_cells}")

    def thresholds(self, n_cells: float) -> tuple[float, float, int]:
        """Dm, Dl, and the gap: the fewest rows in which a cell can pass from one to the other."""
        even = 1 / (n_cells * (1 - self.decay))
        ratio = max(self.sparse / self.dense, (n_cells - self.dense) / (n_cells - self.sparse))
        return self.dense * even, self.sparse * even, max(1, math.floor(math.log(ratio, self.decay)))


class DStream(Recalibrating):
    """D-Stream. Clusters of any shape on a grid; quick, and best in few dimensions."""

    settings_type = DStreamSettings
    merging_macro = "dbscan"

    def __init__(self, settings: DStreamSettings) -> None:
        super().__init__(settings)
        self._measures = np.array([1.0, 2 * settings.dense, 0.0])
        self._adopt(new_cells(np.zeros((0, 0)), np.zeros(0), settings.max_cells, np.zeros(7)))
        if settings.n_cells and settings.thresholds(settings.n_cells)[0] <= 1:
            warnings.warn("one point reaches dstream's dense threshold: raise decay or lower n_cells", stacklevel=2)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        cells, n_dimensions = self._cells, len(shape.n_values)
        summaries = resized_summaries(cells.summaries, n_dimensions, len(cells.indices))
        self._adopt(cells._replace(summaries=summaries, axes=resized(cells.axes, len(cells.axes), n_dimensions)))

    def summaries(self) -> Summaries:
        """The cells that are not sparse, faded to now."""
        kept, factors = self._not_sparse()
        return faded(selected(self._cells.summaries, kept), factors)

    def group(self, summaries: Summaries, previous_k: int) -> Grouping:
        dense = self._thresholds_now()[0]
        if self.settings.adjacency == "faces":
            labels = _linked_by_faces(
                self._cells.indices[self._not_sparse()[0]], summaries.weights, max(dense, LEAST_DENSITY)
            )
        else:
            places = np.einsum("ad,ds->sa", self._cells.axes, summaries.means)
            labels = group_by_valleys(summaries, places, _BANDWIDTH, dense, self.settings.k)
        # A cell is unbounded in the directions that the grid leaves out.
        return Grouping(labels, float(1.5 * self._measures[WIDTH] + 1.5 * self._measures[RESIDUAL]))

    def describe(self, names: Names) -> dict[str, Any]:
        stored = self._cells.summaries.weights[: int(self._cells.facts[COUNT])]
        grid = {"cell_width": float(self._measures[WIDTH]), "directions": len(self._index)}
        return super().describe(names) | {"cells": int(np.count_nonzero(stored))} | grid

    def state(self) -> Arrays:
        fields = dict(zip(Cells._fields[1:], self._cells[1:], strict=True))
        return super().state() | self._cells.summaries._asdict() | fields | {"measures": self._measures}

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        summaries = restored(arrays)
        self._adopt(Cells(summaries, *(arrays[name].copy() for name in Cells._fields[1:])))
        self._measures = arrays["measures"].copy()

    def _adopt(self, cells: Cells) -> None:
        self._cells, self._index = cells, np.zeros(len(cells.axes), np.int64)

    def _begin(self, sample: Floats) -> None:
        settings, directions = self.settings, _leading_directions(sample, self.settings.directions)
        places, residual = _projected(sample, directions)
        width = max(settings.cell_width or _width_per_radius(places) * typical_neighbourhood(places).radius, 1e-50)
        # Centred on a point, a measured grid does not cut through a value that repeats.
        origin = (
            np.zeros(len(directions)) if settings.cell_width else np.sort(places, 0)[len(places) // 2] / width - 0.5
        )
        n_cells = settings.n_cells or _even_cells(np.floor(places / width - origin), settings.dense)
        _, sparse, gap = settings.thresholds(n_cells)
        period = max(gap, _MIN_PERIOD) if settings.delete_sporadic else np.inf
        facts = np.array([0, period, 0, math.log(settings.decay), period, sparse, settings.beta], float)
        self._measures = np.array([width, n_cells, residual], float)
        self._adopt(new_cells(np.ascontiguousarray(directions / width), origin, settings.max_cells, facts))
        self._absorb(sample)

    def _absorb(self, points: Floats) -> None:
        count_points(self._cells, points, self._index)

    def _has_outgrown(self, sample: Floats) -> bool:
        width = self._measures[WIDTH]
        places, residual = _projected(sample, self._cells.axes * width)
        if residual > _OUTGROWN_RESIDUAL * self._measures[RESIDUAL] + width / 2:
            return True
        return not self.settings.cell_width and is_out_of_scale(width / _width_per_radius(places), places)

    def _thresholds_now(self) -> tuple[float, float]:
        """Dm and Dl, in proportion to the weight that the stream has built up so far."""
        dense, sparse, _ = self.settings.thresholds(self._measures[N_CELLS])
        built_up = -math.expm1(self._cells.facts[RATE] * self._cells.facts[NOW])
        return dense * built_up, sparse * built_up

    def _not_sparse(self) -> tuple[Ints, Floats]:
        """Their positions, and how much each has faded since its last point."""
        cells, live = self._cells, slice(int(self._cells.facts[COUNT]))
        factors = np.exp(cells.facts[RATE] * (cells.facts[NOW] - cells.history[live, TOUCHED]))
        kept = np.flatnonzero(cells.summaries.weights[live] * factors > self._thresholds_now()[1])
        return kept, factors[kept]


def _width_per_radius(places: Floats) -> float:
    """A cell's diagonal grows with the number of directions, so its side must shrink."""
    return 2 * math.cbrt(2 / max(places.shape[1], 2))


def _leading_directions(sample: Floats, most: int) -> Floats:
    """[direction, dimension]: the dimensions themselves if they are few, or else principal components."""
    if sample.shape[1] <= most:
        return np.eye(sample.shape[1])
    from sklearn.utils.extmath import randomized_svd

    tamed = np.clip(sample, *np.quantile(sample, [0.005, 0.995], axis=0))
    with repeatably():
        return np.asarray(randomized_svd(tamed - tamed.mean(axis=0), min(most, len(sample)), random_state=0)[2])


def _projected(sample: Floats, directions: Floats) -> tuple[Floats, float]:
    """The points along orthonormal directions, and a distance within which nine in ten lie in all the others."""
    places = np.einsum("pd,ad->pa", sample, directions)
    if len(directions) == sample.shape[1]:
        return places, 0.0
    rest = sample - np.einsum("pa,ad->pd", places, directions)
    rest -= np.median(rest[::16], axis=0)
    return places, float(np.sqrt(np.sort(np.einsum("pd,pd->p", rest, rest))[len(rest) * 9 // 10]))


def _even_cells(indices: Floats, dense: float) -> int:
    """An N at which, by default, a cell is dense with a quarter of the points in a typical point's cell."""
    counts = np.unique(indices, axis=0, return_counts=True)[1] if indices.size else np.array([len(indices)])
    typical = np.quantile(counts, 0.5, weights=counts, method="inverted_cdf") / len(indices)
    # One crowded cell, such as a repeated value, must not make all the others sparse.
    return math.ceil(max(12 / min(typical, 0.02), 2 * dense))


def _linked_by_faces(indices: Ints, weights: Floats, dense_weight: float) -> Ints:
    """Connected dense cells; each transitional cell joins the largest cluster that it borders."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial.distance import cdist

    dense = weights >= dense_weight
    if not dense.any():
        return np.full(len(weights), NOISE)
    adjacent = cdist(indices, indices[dense], "cityblock") <= 1
    clusters = connected_components(adjacent[dense], directed=False)[1].astype(np.int64)
    sizes = adjacent * np.bincount(clusters)[clusters]
    return np.where(adjacent.any(axis=1), clusters[sizes.argmax(axis=1)], NOISE)
