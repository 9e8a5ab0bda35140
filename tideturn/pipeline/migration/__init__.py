"""Bringing a pipeline's stored state from format 1 to the present one. The running code knows only the present one."""

from tideturn.pipeline.migration import classifiers, fields, regressors
from tideturn.pipeline.state import FORMAT_VERSION, State


def migrated(state: State) -> State:
    """The state in the present format. The argument's own dicts and arrays are left as they are."""
    if state.metadata.get("format_version") == FORMAT_VERSION:  # Format 1 had no such key.
        return state
    state = State(dict(state.metadata), {owner: dict(arrays) for owner, arrays in state.arrays.items()})
    for step in (fields, classifiers, regressors):
        step.migrate(state)
    return state
