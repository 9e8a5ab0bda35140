"""Format 1 of the lags, and of the ring in which rows waited for a `label_delay` or a `horizon`."""

import numpy as np

from tideturn.learners.base import Arrays, Ints
from tideturn.pipeline.features.series import COUNT, new_series
from tideturn.pipeline.pending import LABEL, N_NOTES, TARGET, Held, Pending, tickets_for
from tideturn.pipeline.state import State, unprefixed
from tideturn.pipeline.store import Store


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
    transforms, waiting = state.arrays["transforms"], unprefixed("waiting", state.arrays["task"])
    history, series = transforms.pop("history"), new_series(0)
    n_waited = int(waiting["n_rows"][0]) if waiting else 0
    # The clock of the lags ran only if there were lags or scalings.
    series[COUNT] = max(int(transforms.pop("clock")[0]), n_waited)
    transforms["series"], store = np.concatenate([series, history]), Store()
    if n_waited:
        positions, held = waiting_rows(waiting, int(series[COUNT]))
        Pending(store).put(tickets_for(positions, None), held)
    state.arrays["store"] = store.state()


def waiting_rows(waiting: Arrays, count: int) -> tuple[Ints, Held]:
    """With their positions in a series of `count` rows."""
    n_waited, length = int(waiting["n_rows"][0]), len(waiting["labels"])
    ages = np.arange(1, 1 + min(n_waited, length))
    slots, notes = (n_waited - ages) % length, np.full((len(ages), N_NOTES), np.nan)
    notes[:, LABEL], notes[:, TARGET] = waiting["labels"][slots], waiting["targets"][slots]
    features, outputs, memos = (waiting[name][slots] for name in ("features", "outputs", "memos"))
    return count - ages, Held(features, features[:, :0], outputs, memos, notes)
