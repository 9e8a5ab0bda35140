"""How far the rows' own time has come, in a way that wild timestamps cannot upset.

Each *lane*, the rows of one source partition by way of one model, has a clock. It follows small steps once two rows
agree. It leaps, forwards or back, only after a run of rows that were all far from it. Time that lies in the future by
the wall clock, and was reached by a leap, counts only for rows that are dated within that same stretch.
"""

from collections.abc import Sequence

import numpy as np

from tideturn.learners.base import Arrays, Floats, Records
from tideturn.learners.compiling import entry_kernel, kernel

_RUN = 16  # Rows that it takes to leap.
_STEP = 0.1  # Of the wait.
_LIVE_SECONDS = 60.0  # A time this near to the wall clock needs no other row to confirm it.

_LANE = np.dtype(
    [
        ("owner", "i8"),
        ("partition", "i8"),
        ("time", "f8"),  # NaN until it is known.
        ("previous", "f8"),
        ("since", "f8"),  # Where its stretch in the future began, or minus infinity if it counts for all rows.
        ("reached", "f8"),  # The latest time that has counted for all rows.
        ("n_strays", "i8"),
        ("strays", "f8", (_RUN,)),  # A ring of the times that were far from it since it last moved on.
    ]
)


@kernel
def _median(values: Floats) -> float:
    for value in values:
        n_lower = n_higher = 0
        for other in values:
            n_lower, n_higher = n_lower + (other < value), n_higher + (other > value)
        if max(n_lower, n_higher) <= len(values) // 2 and n_lower < len(values) // 2:
            return float(value)
    return np.nan


@kernel
def _stray(lane: Records, time: float, wall: float, wait: float) -> None:
    strays, n_strays, step = lane["strays"], lane["n_strays"], _STEP * wait
    before = strays[(n_strays - 1) % _RUN] if n_strays else np.nan
    strays[n_strays % _RUN], lane["n_strays"] = time, n_strays + 1
    if abs(time - wall) <= min(step, _LIVE_SECONDS):
        target = time
    elif lane["time"] != lane["time"] and abs(time - before) <= step:
        target = min(time, before)
    elif n_strays + 1 >= _RUN:
        target = _median(strays)
    else:
        return
    # A simulation can run ahead of the wall clock, and then its leaps are judged by where it has got to.
    if target <= (lane["reached"] + wait if lane["reached"] > wall + step else wall + step):
        lane["since"] = -np.inf
    elif not -np.inf < lane["since"] <= target:
        lane["since"] = target
        for i in range(min(n_strays + 1, _RUN)):
            lane["since"] = strays[i] if wall < strays[i] < lane["since"] else lane["since"]
    lane["time"] = lane["previous"] = target


@entry_kernel
def _advance(lanes: Records, number: int, times: Floats, wall: float, wait: float) -> None:
    """Each of the `times` is replaced with the time from which its row waits."""
    lane, step = lanes[number], _STEP * wait
    for i in range(len(times)):
        time = times[i]
        if abs(time - lane["time"]) <= step or abs(time - lane["previous"]) <= step:
            if min(time, lane["previous"]) > lane["time"]:
                lane["time"], lane["n_strays"] = min(time, lane["previous"]), 0
            lane["previous"] = time
        elif time == time:
            _stray(lane, time, wall, wait)
        now, counts_for_all = lane["time"], lane["since"] == -np.inf and lane["time"] == lane["time"]
        if counts_for_all:
            lane["reached"] = max(lane["reached"], now)
        if time != time:
            times[i] = now if now == now else wall
        elif counts_for_all and (time < now or time > max(wall, now) + wait):
            times[i] = now  # A row that comes late, or is dated far ahead, gets an ordinary wait.


class Clock:
    def __init__(self, arrays: Arrays) -> None:
        self._lanes = arrays.get("lanes", np.zeros(0, _LANE))
        self._numbers = {lane: n for n, lane in enumerate(self._lanes[["owner", "partition"]].tolist())}

    @property
    def now(self) -> float:
        """The latest time that counts for all rows; minus infinity if there is none."""
        times = self._lanes["time"][self._lanes["since"] == -np.inf]
        return float(np.fmax.reduce(times, initial=-np.inf))

    def spans(self) -> list[tuple[float, float]]:
        """The stretches of time that have passed. The first has no beginning."""
        ahead = self._lanes[self._lanes["since"] > -np.inf]
        return [(-np.inf, self.now), *ahead[["since", "time"]].tolist()]

    def advance(self, owner: int, partition: int, times: Sequence[float], wall: float, wait: float) -> Floats:
        """Take a lane's next rows, and return the time from which each waits."""
        if (owner, partition) not in self._numbers:
            self._numbers[owner, partition] = len(self._lanes)
            lane = np.array([(owner, partition, np.nan, np.nan, -np.inf, -np.inf, 0, 0)], _LANE)
            self._lanes = np.concatenate([self._lanes, lane])
        starts = np.array(times, np.float64)
        _advance(self._lanes, self._numbers[owner, partition], starts, float(wall), float(wait))
        return starts

    def state(self) -> Arrays:
        return {"lanes": self._lanes}
