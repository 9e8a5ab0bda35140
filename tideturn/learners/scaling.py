"""Running standardisation that a wild value cannot spoil, for use inside kernels.

`scales` is a [statistic, column] array from `new_scales`; a target is a table of one column. NaN is skipped.

The highest and the lowest value so far are kept out of the mean and the variance until they are beaten, which takes
care of a wild value among the very first. Later ones are clipped. A run of values that are all far away, or all much
closer together than before, is measured by a second set of statistics, which takes over if the run lasts.
"""

import math

import numpy as np

from tideturn.learners.base import Floats, resized
from tideturn.learners.compiling import inline_kernel, kernel

# INVERSE is 1 / standard deviation, or 0 while a column has been constant. REACH is the greatest distance from the
# mean that has been believed, and a value that is further away than LIMIT is wild. _GROWTH is about the logarithm of
# the factor by which the reach has lately grown.
MEAN, INVERSE, VARIANCE, COUNT, _LOW, _HIGH, _LAST, _REPEATS, _GROWTH, REACH, LIMIT = range(11)
_OF_RUN = LIMIT + 1  # The same statistics follow, of the present run alone.
# A run is either of far values or of small steps, and has their number. _PATIENCE + 1 multiplies the length it needs.
_N_FAR, _N_SMALL_STEPS, _RUN_REACH, _RUN_TRAVEL = range(2 * _OF_RUN, 2 * _OF_RUN + 4)
_LAST_NEAR, _SMALL_SHARE, _USUAL_STEP, _FORMER_MEAN, _FORMER_LIMIT, _PATIENCE = range(_RUN_TRAVEL + 1, _RUN_TRAVEL + 7)

CLIP = 8.0  # In standard deviations.
VALUES_TO_TRUST = 10.0
_MEMORY = 2000.0  # In values.
_WILD, _LONGEST_REACH = 50.0, 250.0  # In standard deviations.
_FAR_REACHES, _WILD_REACHES = 3.0, 4.0
_REACH_KEPT, _PATIENCE_KEPT = 1.0 - 1e-4, 1.0 - 2e-4  # Per value.
_AGREEING_TO_FOLLOW, _FAR_TO_FOLLOW, _FAR_TO_RESTART = 2.0, 5.0, 8.0
_AGREEMENT = 0.2  # The most that far values may differ by, as a share of their distance from the mean.
_CONCEIVABLE = 1e4  # In limits. One scale for both levels would lose the detail of values that are further apart.
_GROWTH_KEPT, _MOST_RISE = 1.0 - 1 / 256, 0.1  # Per value.
_ORDINARY_GROWTH = 2.0  # Even a straight trend shows this much at its start.
_SMALL_STEP, _TINY_STEP = 0.1, 1e-4  # In standard deviations.
_VALUES_PER_LOOK = 64  # Small steps are common, so only this often may one start a run. A tiny one always may.
_FEWEST_SMALL_STEPS, _MOST_SMALL_STEPS = 12.0, 128.0
_LOOKS_REMEMBERED = 16.0
_SLOWING = 100.0  # What a change of unit must divide the steps of a smooth series by.
_NARROWING = 50.0  # What the longest run of small steps must divide the deviation by. A shorter one needs more.
_MOST_PATIENCE = 63.0
_LONGEST_BURST = 200.0  # In values.


def new_scales(n_columns: int = 0) -> Floats:
    return np.zeros((_PATIENCE + 1, n_columns))


def resized_scales(scales: Floats, n_columns: int) -> Floats:
    return resized(scales, len(scales), n_columns)


@inline_kernel
def standardised(scales: Floats, column: int, value: float) -> float:
    """The z-score, within `CLIP`. A missing value, or any value of a constant column, gives 0."""
    score = (value - scales[MEAN, column]) * scales[INVERSE, column]
    return float(min(max(score, -CLIP), CLIP)) if score == score else 0.0


@inline_kernel
def deviation(scales: Floats, column: int) -> float:
    """The standard deviation that `standardised` divides by; 0 for a constant column."""
    return float(1.0 / scales[INVERSE, column]) if scales[INVERSE, column] > 0 else 0.0


@inline_kernel
def _leniency(count: float) -> float:
    """A few values may lie close together by chance."""
    return 1.0 if count >= 7 else 20.0 / max(count - 2.0, 1.0) ** 2


@inline_kernel
def learning_limit(scales: Floats, column: int) -> float:
    """The distance from the mean up to which a value is fit to be learned."""
    count = scales[COUNT, column]
    return float(scales[LIMIT, column] * _leniency(count)) if count else math.inf


@inline_kernel
def is_wild(scales: Floats, column: int, value: float) -> bool:
    return bool(abs(value - scales[MEAN, column]) > learning_limit(scales, column))


@inline_kernel
def is_far(scales: Floats, column: int, value: float) -> bool:
    """Whether a value is well outside those so far, though it need not be wild."""
    distance = abs(value - scales[MEAN, column])
    if scales[COUNT, column] < VALUES_TO_TRUST or scales[VARIANCE, column] == 0:
        return is_wild(scales, column, value)
    return bool(distance * scales[INVERSE, column] > CLIP and distance > _FAR_REACHES * scales[REACH, column])


@inline_kernel
def is_conceivable(scales: Floats, column: int, value: float) -> bool:
    """Whether a wild value is near enough to be believed on little evidence."""
    return bool(abs(value - scales[MEAN, column]) < _CONCEIVABLE * scales[LIMIT, column])


@kernel
def _continues_growth(scales: Floats, column: int, gap: float) -> bool:
    """Scales learn only from labelled rows, so where labels are late, a growing column is far ahead of its scale."""
    is_onward = gap * (scales[_LAST, column] - scales[MEAN, column]) > 0
    return bool(is_onward and abs(gap) < scales[LIMIT, column] * math.exp(scales[_GROWTH, column] - _ORDINARY_GROWTH))


@inline_kernel
def tamed(scales: Floats, column: int, value: float) -> float:
    """The value itself; or, if neither the limit nor the column's growth allows it, the nearest usual value."""
    gap = value - scales[MEAN, column]
    if abs(gap) > scales[LIMIT, column] and scales[COUNT, column] and not _continues_growth(scales, column, gap):
        edge = min(scales[REACH, column], CLIP * deviation(scales, column))
        return float(scales[MEAN, column] + math.copysign(edge, gap))
    return value


@inline_kernel
def present(scales: Floats, column: int) -> int:
    """The first of the statistics that say where a column now is: those of its run, after several far values."""
    if scales[_N_FAR, column] < _AGREEING_TO_FOLLOW:
        return 0
    # Values that are close together speak for a new level sooner, unless they are equal, as an error code would be.
    width = scales[_OF_RUN + _HIGH, column] - scales[_OF_RUN + _LOW, column]
    agree = 0 < width < _AGREEMENT * abs(scales[_OF_RUN + MEAN, column] - scales[MEAN, column])
    return _OF_RUN if agree or scales[_N_FAR, column] >= _FAR_TO_FOLLOW else 0


@kernel
def _judge_extremes(scales: Floats, column: int) -> None:
    """Set the reach of a young or constant column. The further extreme counts if the nearer one bears it out."""
    count, low, high = scales[COUNT, column], scales[_LOW, column], scales[_HIGH, column]
    # Of two values that are orders of magnitude apart, the larger is the likelier to be the wild one.
    centre = scales[MEAN, column] if count > 2 else low if abs(low) < abs(high) else high
    near, far = min(high - centre, centre - low), max(high - centre, centre - low)
    spread = math.sqrt(scales[VARIANCE, column])
    near = max(near, spread)
    # A column that has not varied has no unit but its own size.
    size = abs(centre) if centre else 1.0
    is_believed = far <= _WILD * _leniency(count) * (near if near > 0 else size)
    reach = far if is_believed else near
    if count <= 2:
        scales[MEAN, column] = 0.5 * (low + high) if is_believed else centre
    if spread == 0:
        spread = 0.5 * (high - low) if is_believed else near
    scales[INVERSE, column], scales[REACH, column] = 1.0 / spread if spread > 1e-100 else 0.0, reach
    reaches = _WILD if count <= VALUES_TO_TRUST else _WILD_REACHES
    scales[LIMIT, column] = reaches * reach if reach > 0 else _WILD * size


@inline_kernel
def set_spread(scales: Floats, column: int, variance: float, reach: float) -> None:
    """For a column that has varied."""
    spread = math.sqrt(variance)
    reach = min(reach, _LONGEST_REACH * spread)
    scales[VARIANCE, column], scales[INVERSE, column] = variance, 1.0 / spread if spread > 1e-100 else 0.0
    scales[REACH, column], scales[LIMIT, column] = reach, max(_WILD * spread, _WILD_REACHES * reach)


@inline_kernel
def count_far_values(scales: Floats, column: int) -> int:
    """How many of the latest values in turn were far."""
    return int(scales[_N_FAR, column])


@kernel
def believe(scales: Floats, column: int, value: float) -> None:
    """Make room for a wild value that the caller has reason to take for true, and for more of its kind."""
    distance = abs(value - scales[MEAN, column])
    set_spread(scales, column, scales[VARIANCE, column] + distance**2 / min(scales[COUNT, column], _MEMORY), distance)
    # The quiet between two such values is no change of unit.
    scales[_PATIENCE, column] = _MOST_PATIENCE


@inline_kernel
def _count(scales: Floats, column: int, value: float, far: bool) -> None:
    count, mean, variance = scales[COUNT, column] + 1.0, scales[MEAN, column], scales[VARIANCE, column]
    low, high = (scales[_LOW, column], scales[_HIGH, column]) if count > 1 else (value, value)
    gap = min(max(value, low), high) - mean
    if abs(gap) * scales[INVERSE, column] > CLIP:
        if count > VALUES_TO_TRUST and variance > 0:
            # Steady growth is not held back, however fast it is: each value is borne out by the one before.
            is_growing = not far and value != scales[_LAST, column]
            borne_out = min(abs(scales[_LAST, column] - mean), scales[REACH, column]) if is_growing else 0.0
            gap = math.copysign(min(abs(gap), max(CLIP / scales[INVERSE, column], borne_out)), gap)
        elif far:
            gap = math.copysign(scales[REACH, column], gap)
    reach = max(scales[REACH, column] * _REACH_KEPT, abs(gap) if variance == 0 else 0.0 if far else abs(value - mean))
    if count > 3:
        share = 1.0 / min(count - 2.0, _MEMORY)
        mean, variance = mean + share * gap, (1.0 - share) * (variance + share * gap * gap)
    elif count == 3:
        mean = min(max(value, low), high)
    scales[MEAN, column], scales[VARIANCE, column], scales[COUNT, column] = mean, variance, count
    scales[_LOW, column], scales[_HIGH, column], scales[_LAST, column] = min(low, value), max(high, value), value
    if count > VALUES_TO_TRUST and variance > 0:
        former = scales[REACH, column]
        rise = min(reach / former - 1.0, _MOST_RISE) if reach > former else 1e-30  # Never a slow subnormal.
        scales[_GROWTH, column] = scales[_GROWTH, column] * _GROWTH_KEPT + rise
        set_spread(scales, column, variance, reach)
    else:
        _judge_extremes(scales, column)


@inline_kernel
def _clear(scales: Floats, column: int) -> None:
    for statistic in range(_OF_RUN):
        scales[statistic, column] = 0.0


@inline_kernel
def _end_run(scales: Floats, column: int) -> None:
    scales[REACH, column] = max(scales[REACH, column], scales[_RUN_REACH, column])
    scales[_N_FAR, column] = scales[_N_SMALL_STEPS, column] = 0.0
    scales[_RUN_REACH, column] = scales[_RUN_TRAVEL, column] = 0.0


@kernel
def _extend_run(scales: Floats, column: int, value: float, far: bool, step: float) -> bool:
    """Whether the run has taken over. `step` is 0 for a value that is no evidence either way."""
    run, kind = scales[_OF_RUN:], _N_FAR if far else _N_SMALL_STEPS
    if far or step > 0:
        if scales[kind, column] == 0:
            _end_run(scales, column)
            _clear(run, column)
        scales[kind, column] += 1.0
        scales[_RUN_TRAVEL, column] += step
    if far and not is_wild(scales, column, value):
        scales[_RUN_REACH, column] = max(scales[_RUN_REACH, column], abs(value - scales[MEAN, column]))
    _count(run, column, value, is_wild(run, column, value))
    patience, n_steps = 1.0 + math.floor(scales[_PATIENCE, column] + 0.5), scales[_N_SMALL_STEPS, column]
    has_lasted, has_failed = scales[_N_FAR, column] >= _FAR_TO_RESTART * patience, False
    if n_steps >= _FEWEST_SMALL_STEPS:
        spread, shortness = deviation(run, column), _MOST_SMALL_STEPS * patience / n_steps
        # A smooth series also takes small steps, but they are small beside the run's own spread, and as large as ever.
        mean_step = scales[_RUN_TRAVEL, column] / n_steps
        is_new = mean_step > 0.5 * spread or mean_step * _SLOWING < scales[_USUAL_STEP, column]
        is_narrow = spread * _NARROWING * shortness**2 < deviation(scales, column)
        has_lasted = is_new and is_narrow and n_steps >= _FEWEST_SMALL_STEPS * patience
        has_failed = not is_new or shortness <= 1
    if has_lasted or has_failed:
        _end_run(scales, column)
    if has_lasted:
        scales[_USUAL_STEP, column] = scales[_SMALL_SHARE, column] = 0.0
        scales[_FORMER_MEAN, column] = scales[MEAN, column]
        scales[_FORMER_LIMIT, column] = scales[LIMIT, column] if is_wild(scales, column, run[MEAN, column]) else 0.0
        for statistic in range(_OF_RUN):
            scales[statistic, column] = run[statistic, column]
        # A column that keeps switching between two states is better served by one scale that covers both.
        scales[_PATIENCE, column] = min(4.0 * patience - 1.0, _MOST_PATIENCE)
    return bool(has_lasted)


@inline_kernel
def _note_step(scales: Floats, column: int, step: float) -> bool:
    """Whether a step is small enough to start or extend a run."""
    size, is_looking = step * scales[INVERSE, column], int(scales[COUNT, column]) % _VALUES_PER_LOOK == 0
    if is_looking:
        share = scales[_SMALL_SHARE, column]
        scales[_SMALL_SHARE, column] += ((1.0 if size < _SMALL_STEP else 1e-9) - share) / _LOOKS_REMEMBERED
        usual = scales[_USUAL_STEP, column] if scales[_USUAL_STEP, column] > 0 else step
        scales[_USUAL_STEP, column] = usual ** (1.0 - 1.0 / _LOOKS_REMEMBERED) * step ** (1.0 / _LOOKS_REMEMBERED)
    # Most steps of a smooth or heavy-tailed column are small, and then one must be far smaller than usual to be news.
    is_unusual = scales[_SMALL_SHARE, column] < 0.5 or step < _SMALL_STEP * scales[_USUAL_STEP, column]
    is_news = is_unusual and (is_looking or scales[_N_SMALL_STEPS, column] > 0)
    return bool(size < (_SMALL_STEP if is_news else _TINY_STEP))


@kernel
def _end_burst(scales: Floats, column: int, value: float) -> bool:
    """Start again if the run that took over was only a burst of wild values, and this one is back where they began."""
    from_former = abs(value - scales[_FORMER_MEAN, column])
    from_present = abs(value - scales[MEAN, column])
    is_back = from_former < scales[_FORMER_LIMIT, column] and from_present > max(
        2.0 * scales[REACH, column], from_former
    )
    if is_back or scales[COUNT, column] > _LONGEST_BURST:
        scales[_FORMER_LIMIT, column] = 0.0
    if is_back:
        _end_run(scales, column)
        _clear(scales, column)
        _count(scales, column, value, False)
    return bool(is_back)


@inline_kernel
def observe(scales: Floats, column: int, value: float) -> bool:
    """Count a value. True if the column has just started again, at a new level or in a new unit."""
    repeats = scales[_REPEATS, column] + 1.0 if value == scales[_LAST, column] else 0.0
    # A stuck column is left alone, or its variance would fade to nothing.
    if value != value or repeats > _MEMORY:
        return False
    if scales[_FORMER_LIMIT, column] > 0 and _end_burst(scales, column, value):
        return True
    far, has_varied = is_far(scales, column, value), scales[VARIANCE, column] > 0
    # The zeros of a sparse column neither end a run nor add to it.
    step = 0.0 if far else abs(value - scales[_LAST_NEAR, column])
    in_run = scales[_N_FAR, column] + scales[_N_SMALL_STEPS, column] > 0
    if not far:
        scales[_LAST_NEAR, column] = value
    is_small = step > 0 and _note_step(scales, column, step)
    if has_varied and (far or (is_small if step > 0 else in_run)):
        if _extend_run(scales, column, value, far, step):
            return True
    elif in_run:
        _end_run(scales, column)
    _count(scales, column, value, far)
    scales[_REPEATS, column] = repeats
    if scales[_PATIENCE, column] > 0.25:
        scales[_PATIENCE, column] *= _PATIENCE_KEPT
    return False
