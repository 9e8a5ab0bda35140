"""An online self-organising map (Kohonen, 1982) whose units keep cluster features."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Names, Shape, resized
from tideturn.learners.clustering.base import ClusterLearner, ClusterSettings
from tideturn.learners.clustering.summaries import (
    Summaries,
    absorb,
    fade,
    least,
    nearest_centres,
    new_summaries,
    of_points,
    pooled,
    resized_summaries,
    restored,
    selected,
    squared_distances,
)
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel

_ROWS, _LONGEST_PULL = range(2)
_PERIOD = 32  # Rows between steps of fading and shrinking.
_FIRST_RATE = 0.5
_PULL_IN_SPREADS = 10.0  # A point further off pulls no harder, so that a wild one cannot scatter the map.
_LEFT_BEHIND = 9.0  # In squared distances between neighbouring units.
_FORGOTTEN_WEIGHT = 0.25


class MapSettings(ClusterSettings, frozen=True):
    side: Annotated[int, Meta(ge=2, le=100, description="Units along each side of the square map")] = 10
    settling: Annotated[float, Meta(gt=0, description="Rows in which rate and width get halfway to their floors")] = (
        100.0
    )
    min_rate: Annotated[float, Meta(gt=0, le=0.5, description="The learning rate's floor")] = 0.05
    min_width: Annotated[float, Meta(gt=0, le=100, description="The neighbourhood's floor, in units")] = 0.5
    half_life: Annotated[float, Meta(ge=10, description="Rows after which a row counts half in a summary")] = 1000.0


class _Schedule(NamedTuple):
    settling: float
    min_rate: float
    min_width: float
    fading: float


class _Map(NamedTuple):
    prototypes: Floats  # [dimension, unit], with the units row by row.
    falloff: Floats  # [offset + side - 1]: a pull is the product of this for the offsets down and across.
    gauges: Floats  # _ROWS and _LONGEST_PULL


@kernel
def _age(som: _Map, units: Summaries, schedule: _Schedule) -> None:
    side, youth = (len(som.falloff) + 1) // 2, 0.5 ** (som.gauges[_ROWS] / schedule.settling)
    rate = schedule.min_rate + youth * (_FIRST_RATE - schedule.min_rate)
    width = schedule.min_width + youth * max(side / 2 - schedule.min_width, 0.0)
    for i in range(len(som.falloff)):
        widths = abs(i - side + 1) / width
        som.falloff[i] = math.sqrt(rate) * math.exp(-widths * widths / 2) if widths < 5 else 0.0
    for unit in range(len(units.weights)):
        fade(units, unit, schedule.fading)
        if units.weights[unit] < _FORGOTTEN_WEIGHT * schedule.fading:
            units.weights[unit] = 0.0


@inline_kernel
def _has_moved_on(prototypes: Floats, units: Summaries, unit: int, usual: float) -> bool:
    """Whether the unit is now so far from its summary that adding to it would blur two places into one."""
    total = 0.0
    for d in range(len(prototypes)):
        total += (prototypes[d, unit] - units.means[d, unit]) ** 2
    return total > _LEFT_BEHIND * usual


@entry_kernel
def _learn(som: _Map, units: Summaries, schedule: _Schedule, points: Floats, scratch: Floats) -> None:
    prototypes, falloff, gauges = som
    side = (len(falloff) + 1) // 2
    for row in range(len(points)):
        point = points[row]
        if int(gauges[_ROWS]) % _PERIOD == 0:
            _age(som, units, schedule)
        gauges[_ROWS] += 1
        squared_distances(prototypes, point, scratch)
        best = least(scratch)
        down, across = divmod(best, side)
        beside, above = best - 1 if across else best + 1, best - side if down else best + side
        if _has_moved_on(prototypes, units, best, max(scratch[beside], scratch[above])):
            units.weights[best] = 0.0
        absorb(units, best, point, 1.0)
        damping = min(1.0, gauges[_LONGEST_PULL] / math.sqrt(scratch[best]))
        along_row = falloff[side - 1 - across :]
        for i in range(side):
            pulls, strength = scratch[i * side :], damping * falloff[side - 1 - down + i]
            for j in range(side):
                pulls[j] = strength * along_row[j]
        for d in range(len(point)):
            along, value = prototypes[d], point[d]
            for unit in range(len(scratch)):
                along[unit] += scratch[unit] * (value - along[unit])


class SelfOrganisingMap(ClusterLearner):
    """A self-organising map. A grid of summaries in which neighbours are alike."""

    settings_type = MapSettings

    def __init__(self, settings: MapSettings) -> None:
        super().__init__(settings)
        n_units, fading = settings.side**2, 0.5 ** (_PERIOD / settings.half_life)
        self._map = _Map(np.zeros((0, n_units)), np.zeros(2 * settings.side - 1), np.zeros(2))
        self._units, self._scratch = new_summaries(0, n_units), np.zeros(n_units)
        self._schedule = _Schedule(*map(float, (settings.settling, settings.min_rate, settings.min_width, fading)))

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self._map = self._map._replace(prototypes=resized(self._map.prototypes, len(shape.n_values)))
        self._units = resized_summaries(self._units, len(shape.n_values), len(self._scratch))

    def start(self, sample: Floats) -> None:
        self._map.prototypes[:] = sample[np.linspace(0, len(sample) - 1, len(self._scratch)).astype(int)].T
        self._map.gauges[_LONGEST_PULL] = _PULL_IN_SPREADS * (math.sqrt(sample.var(axis=0).sum()) or 1.0)
        self.learn(sample)
        # The map has moved under the summaries gathered so far, so they are gathered again.
        nearest = nearest_centres(sample, self._map.prototypes.T)
        self._units = pooled(of_points(sample), nearest, len(self._scratch))

    def learn(self, points: Floats) -> None:
        _learn(self._map, self._units, self._schedule, points, self._scratch)

    def summaries(self) -> Summaries:
        return selected(self._units, self._units.weights > 0)

    def describe(self, names: Names) -> dict[str, Any]:
        hits = self._units.weights.reshape(self.settings.side, -1).round(1)
        return super().describe(names) | {"unit_weights": hits.tolist()}

    def state(self) -> Arrays:
        return self._map._asdict() | self._units._asdict()

    def restore(self, arrays: Arrays) -> None:
        self._map = _Map(*(arrays[name].copy() for name in _Map._fields))
        self._units = restored(arrays)
