"""Feature rows as points in a space where distance means something, and back again."""

from typing import Any

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape, resized
from tideturn.learners.compiling import entry_kernel

_MAX_CATEGORY_DIMENSIONS = 32  # Further categories share these.
_HEAVY_TAIL = 2.5  # The standard deviation, in units of the spread of the middle of the sample.
_MAX_COORDINATE = 1e100
_COMMONEST = 3
_ROWS_TO_SEE_A_COUNT = 30
_UNEVENNESS = 2.6  # The mean square of the steps over their squared mean. Random arrivals give 2.

# A numeric value x lies at (t - SHIFT) * GAIN, where t is x - CENTRE or, with a KNEE, asinh((x - CENTRE) / KNEE).
# A GAIN of 0 holds a field at 0 until it has varied.
CENTRE, KNEE, SHIFT, GAIN = range(4)
FEATURE, CODE = range(2)
_NUMERIC = -1


@entry_kernel
def _embed(rows: Floats, axes: Ints, scales: Floats, points: Floats) -> None:
    for i in range(len(rows)):
        for d in range(len(axes)):
            value = rows[i, axes[d, FEATURE]]
            if value != value:
                points[i, d] = 0.0
            elif axes[d, CODE] != _NUMERIC:
                points[i, d] = int(value) % _MAX_CATEGORY_DIMENSIONS == axes[d, CODE]
            else:
                value -= scales[d, CENTRE]
                if scales[d, KNEE] > 0:
                    value = np.arcsinh(value / scales[d, KNEE])
                value = (value - scales[d, SHIFT]) * scales[d, GAIN]
                points[i, d] = min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE)


class Space:
    """A missing number lies at the field's typical value, and a missing category is none of them."""

    def __init__(self, scaling: str) -> None:
        self._scaling = scaling
        self.axes = np.zeros((0, 2), np.int64)  # [dimension, FEATURE or CODE]; only ever appended to.
        self._scales = np.zeros((0, GAIN + 1))

    def reshape(self, shape: Shape) -> None:
        known = set(map(tuple, self.axes.tolist()))
        added = [
            (feature, code)
            for feature, n_values in enumerate(shape.n_values)
            for code in (range(min(n_values, _MAX_CATEGORY_DIMENSIONS)) if n_values else [_NUMERIC])
            if (feature, code) not in known
        ]
        self.axes = np.concatenate([self.axes, np.array(added, np.int64).reshape(-1, 2)])
        self._scales = resized(self._scales, len(self.axes))

    def fit(self, rows: Floats, may_be_ids: Any, *, anew: bool) -> None:
        """Scale the fields that have not varied before or, if `anew`, all of them. One that counts up stays at 0."""
        chosen = np.flatnonzero((self.axes[:, CODE] == _NUMERIC) & (anew | (self._scales[:, GAIN] == 0)))
        if not len(chosen):
            return
        values = rows.T[self.axes[chosen, FEATURE]]
        seen = (values == values).any(axis=1)
        chosen, values = chosen[seen], values[seen]
        scales = self._scales_of(values)
        are_ids = may_be_ids[self.axes[chosen, FEATURE]] & counts_up(values)
        if self._scaling != "none" and are_ids.sum() < len(self.axes):
            scales[are_ids, KNEE:] = 0
        self._scales[chosen] = scales

    def unused_features(self) -> Ints:
        return np.compress((self.axes[:, CODE] == _NUMERIC) & (self._scales[:, GAIN] == 0), self.axes[:, FEATURE])

    def embed(self, rows: Floats) -> Floats:
        points = np.empty((len(rows), len(self.axes)))
        _embed(rows, self.axes, self._scales, points)
        return points

    def dimension_names(self, names: Names) -> list[str]:
        return [names.features[feature] for feature in self.axes[:, FEATURE]]

    def centres(self, means: Floats, names: Names, recent_rows: Floats) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """For each of [dimension, cluster]: the centre in the user's units, and the commonest categories' shares."""
        centre, knee, shift, gain = self._scales.T[:, :, None]
        with np.errstate(all="ignore"):
            values = np.where(gain > 0, means / gain, 0) + shift
            values = centre + np.where(knee > 0, np.sinh(values) * knee, values)
        results: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, {}) for _ in range(means.shape[1])]
        by_feature: dict[int, list[int]] = {}
        for dimension, feature in enumerate(self.axes[:, FEATURE].tolist()):
            by_feature.setdefault(feature, []).append(dimension)
        for feature, name in enumerate(names.features):
            dimensions = by_feature[feature]
            if self.axes[dimensions[0], CODE] == _NUMERIC:
                for (place, _), value in zip(results, values[dimensions[0]].tolist(), strict=True):
                    place[name] = value
                continue
            words = _dimension_words(names.categories[feature], recent_rows[:, feature])
            for (place, commonest), shares in zip(results, means[dimensions].T, strict=True):
                order = np.argsort(-shares[: len(words)], kind="stable")[:_COMMONEST]
                commonest[name] = {words[code]: round(float(shares[code]), 4) for code in order if shares[code] > 1e-4}
                place[name] = next(iter(commonest[name]), None)
        return results

    def state(self) -> Arrays:
        return {"axes": self.axes, "scales": self._scales}

    def restore(self, arrays: Arrays) -> None:
        self.axes, self._scales = arrays["axes"], arrays["scales"]

    @np.errstate(all="ignore")
    def _scales_of(self, values: Floats) -> Floats:
        """[field, CENTRE to GAIN], from [field, row]. Each field has a value."""
        low, tenth, lower, median, upper, ninetieth, high = _quantiles(values, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
        knee, has_varied = np.zeros(len(values)), high - low >= 1e-100
        if self._scaling == "none":
            return np.column_stack([np.nanmean(values, axis=1), knee, knee, knee + 1])
        values, spread = values - median[:, None], high - low
        if self._scaling == "auto":
            # In a normal sample, these three are each about the standard deviation.
            middles = (upper - lower) / 1.35, (ninetieth - tenth) / 2.56, np.nanmean(np.abs(values), axis=1) * 1.25
            middle = np.select([each > 0 for each in middles], middles)
            heavy = (np.nanstd(values, axis=1) > _HEAVY_TAIL * middle) & (_HEAVY_TAIL * middle > 1e-100) & has_varied
            knee[heavy] = middle[heavy]
            values[heavy] = np.arcsinh(values[heavy] / knee[heavy, None])
        spread = spread if self._scaling == "range" else np.nanstd(values, axis=1)
        shift, gain = np.where(has_varied, [np.nanmean(values, axis=1), 1 / spread], 0.0)
        return np.column_stack([median, knee, shift, gain])


def _quantiles(values: Floats, shares: list[float]) -> Floats:
    """[share, field]. `np.nanquantile` would go through the fields one by one."""
    ordered, fields = np.sort(values, axis=1), np.arange(len(values))
    places = np.outer(shares, (values == values).sum(axis=1) - 1)
    under, over = ordered[fields, np.floor(places).astype(int)], ordered[fields, np.ceil(places).astype(int)]
    return np.asarray(under + (over - under) * (places % 1))


def counts_up(values: Floats) -> Any:
    """Per field: in whole and fairly even steps, as a row number or an epoch time does, but a sorted field does not.

    A few falls are allowed, since the rows may be a ring.
    """
    steps = np.diff(values, axis=1)
    n_rises, n_falls, rises = (steps > 0).sum(axis=1), (steps < 0).sum(axis=1), np.fmax(steps, 0)
    is_whole = ~(np.floor(values) < values).any(axis=1)
    is_even = n_rises * np.square(rises).sum(axis=1) <= _UNEVENNESS * np.square(rises.sum(axis=1))
    return is_whole & is_even & (n_rises >= max(_ROWS_TO_SEE_A_COUNT, steps.shape[1] / 2)) & (n_falls < 0.05 * n_rises)


def _dimension_words(categories: Any, recent_codes: Floats) -> list[Any]:
    """Each dimension's category. Of several that share one, the commonest among the recent rows."""
    counts = np.bincount(recent_codes[~np.isnan(recent_codes)].astype(int), minlength=len(categories))
    step = _MAX_CATEGORY_DIMENSIONS
    return [categories[code + step * int(counts[code::step].argmax())] for code in range(min(step, len(categories)))]
