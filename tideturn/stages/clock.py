"""How far the rows' own time has come, in a way that wild timestamps cannot upset.

Each *lane*, the rows of one source partition by way of one model, has a clock. It follows small steps once two rows
agree, and leaps, forwards or back, only after a run of rows that were far from it. A time that lies in the future, by
the wall clock, never makes it leap. Such times have a second clock, which counts only for rows dated like them.
"""

from collections.abc import Sequence

import numpy as np

from tideturn.learners.base import Arrays, Floats, Records
from tideturn.learners.compiling import entry_kernel, kernel

_RUN = 16  # Rows that it takes to leap.
_STEP = 0.1  # Of the wait.
_LIVE_SECONDS = 60.0  # A time this near to the wall clock needs no other row to confirm it.

_TRACK = np.dtype(
    [
        ("time", "f8"),  # NaN until it is known.
        ("previous", "f8"),  # The latest time that was a small step ahead of it.
        ("since", "f8"),  # The earliest time for which it counts.
        ("n_strays", "i8"),  # Times that were far from it,
        ("strays", "f8", (_RUN,)),  # and a ring of those.
        ("pull", "i8"),  # How many strays have not been made up for by rows that moved it on.
    ]
)
_PRESENT, _FUTURE = range(2)
_LANE = np.dtype([("owner", "i8"), ("partition", "i8"), ("tracks", _TRACK, (2,))])


@kernel
def _median(values: Floats) -> float:
    for value in values:
        n_lower = n_higher = 0
        for other in values:
            n_lower, n_higher = n_lower + (other < value), n_higher + (other > value)
        if n_higher <= len(values) // 2 and n_lower < len(values) // 2:
            return float(value)
    return np.nan


@kernel
def _is_near(track: Records, time: float, step: float) -> bool:
    return bool(abs(time - track["time"]) <= step or abs(time - track["previous"]) <= step)


@kernel
def _follow(track: Records, time: float, step: float, is_live: bool) -> None:
    strays, n_strays = track["strays"], track["n_strays"]
    latest_stray = strays[(n_strays - 1) % _RUN] if n_strays else np.nan
    if _is_near(track, time, step):
        if min(time, track["previous"]) > track["time"]:
            # While the clock moves on, no rows from the past take it back, but a majority that is ahead takes it over.
            track["pull"] = max(0, track["pull"] - 1) if latest_stray > time else 0
            track["time"] = min(time, track["previous"])
        if time > track["time"]:
            track["previous"] = time
        return
    strays[n_strays % _RUN], track["n_strays"], track["pull"] = time, n_strays + 1, min(track["pull"] + 1, _RUN)
    if is_live:
        track["time"] = track["previous"] = time
    elif track["time"] != track["time"] and abs(time - latest_stray) <= step:
        track["time"], track["previous"] = min(time, latest_stray), max(time, latest_stray)
    elif track["pull"] == _RUN:
        track["time"] = track["previous"] = _median(strays)


@entry_kernel
def _advance(tracks: Records, times: Floats, wall: float, wait: float) -> None:
    """Each of the `times` is replaced with the time from which its row waits."""
    present, future, step = tracks[_PRESENT], tracks[_FUTURE], _STEP * wait
    for i in range(len(times)):
        time = times[i]
        # A simulation can run ahead of the wall clock, and then the future begins where it has got to.
        limit = present["time"] + wait if present["time"] > wall + step else wall + step
        if time > limit and not _is_near(present, time, step):
            future["since"] = min(future["since"], time)
            _follow(future, time, step, False)
            # Until a row in the future has some company there, it gets an ordinary wait.
            if future["time"] != future["time"] and present["time"] == present["time"]:
                times[i] = present["time"]
        elif time == time:
            _follow(present, time, step, abs(time - wall) <= min(step, _LIVE_SECONDS))
            times[i] = present["time"] if time < present["time"] else time  # A row that comes late waits in full.
        else:
            known = present["time"] if present["time"] == present["time"] else future["time"]
            times[i] = known if known == known else wall


class Clock:
    def __init__(self, arrays: Arrays) -> None:
        self._lanes = arrays.get("lanes", np.zeros(0, _LANE))
        self._numbers = {lane: n for n, lane in enumerate(self._lanes[["owner", "partition"]].tolist())}

    @property
    def now(self) -> float:
        """The latest time that counts for all rows; minus infinity if there is none."""
        return float(np.fmax.reduce(self._lanes["tracks"]["time"][:, _PRESENT], initial=-np.inf))

    def spans(self) -> list[tuple[float, float]]:
        """The stretches of time that have passed. The first has no beginning."""
        ahead = self._lanes["tracks"][:, _FUTURE]
        return [(-np.inf, self.now), *ahead[["since", "time"]][~np.isnan(ahead["time"])].tolist()]

    def advance(self, owner: int, partition: int, times: Sequence[float], wall: float, wait: float) -> Floats:
        """Take a lane's next rows, and return the time from which each waits."""
        if (owner, partition) not in self._numbers:
            self._numbers[owner, partition] = len(self._lanes)
            lane = np.array([(owner, partition, [(np.nan, np.nan, np.inf, 0, 0, 0)] * 2)], _LANE)
            self._lanes = np.concatenate([self._lanes, lane])
        starts = np.array(times, np.float64)
        _advance(self._lanes["tracks"][self._numbers[owner, partition]], starts, float(wall), float(wait))
        return starts

    def state(self) -> Arrays:
        return {"lanes": self._lanes}
