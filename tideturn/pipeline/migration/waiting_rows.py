"""Format 1 of a row that waits for a late label: three widths as floats, then its features, outputs and memo."""

import numpy as np

from tideturn.pipeline.store import Store

_POSITION = slice(1, 9)  # Of a ticket. It was the whole of the key.


def take_format_1_row(store: Store, ticket: bytes) -> bytes | None:
    """The row as `Pending` stores one, with neither a group's features nor notes."""
    if len(ticket) != _POSITION.stop or not (row := store.take(ticket[_POSITION])):
        return None
    n_features, n_outputs, n_memos = np.frombuffer(row, count=3)
    return np.array([n_features, 0, n_outputs, n_memos, 0, 0], np.uint32).tobytes() + row[3 * 8 :]
