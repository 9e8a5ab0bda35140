"""A pipeline's own state."""

from tideturn.pipeline.migration import classifiers, fields, regressors, series
from tideturn.pipeline.state import FORMAT_VERSION, State


def migrated(state: State) -> State:
    """The state in the present format. The argument's own dicts and arrays are left as they are."""
    if state.metadata.get("format_version") == FORMAT_VERSION:  # Format 1 had no such key.
        return state
    state = State(dict(state.metadata), {owner: dict(arrays) for owner, arrays in state.arrays.items()})
    if fleet := state.metadata.pop("fleet", None):
        # The stored spec was that of the shared model, which had no lags. Restoring it under this one adds them.
        state.metadata["spec"] = fleet["spec"]
        state.metadata["groups"] = {name: fleet["counts"][name] for name in ("groups", "served_by_own")}
        state.metadata["changes"] = fleet["counts"]["changes"]
    for step in (fields, classifiers, regressors, series):
        step.migrate(state)
    return state
