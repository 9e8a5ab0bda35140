"""Format 1 of the classifiers."""

from tideturn.pipeline.state import State


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
