"""Format 1 of the spec, the schema and the scores."""

import numpy as np

from tideturn.pipeline.state import State


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
    if "waiting.n_rows" in state.arrays["task"]:
        state.arrays["task"]["label_age"] = np.zeros(1, np.int64)
