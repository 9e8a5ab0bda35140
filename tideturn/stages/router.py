"""Sending each record of the input to the model that is to see it. A router keeps no state."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from tideturn.formats.bundles import as_messages
from tideturn.formats.decoder import Records, bundles_among
from tideturn.pipeline.groups.cache import partition_of
from tideturn.pipeline.input.decoding import decode_all
from tideturn.pipeline.input.names import as_names
from tideturn.pipeline.input.records import field_of
from tideturn.pipeline.spec import Spec

_ROWS_PER_MESSAGE = 500  # A model commits only between two messages.


class Router:
    """Records with one value of the `field` go to one model. A record that has none goes to any."""

    def __init__(self, spec: Spec, field: str | None, n_models: int) -> None:
        self._spec, self._field, self._n_models = spec, field, n_models

    def route(self, records: Records) -> Iterator[tuple[int, Records]]:
        """Runs of records, each with the partition of its model."""
        field, home = self._field, records.partition % self._n_models
        if not field or self._n_models == 1:
            owners = np.full(len(records.values), home)
        else:
            rows = decode_all(records.values)
            if bundles := bundles_among(
                records, [i for i, row in enumerate(rows) if type(row) is not dict], self._spec
            ):
                records = records.replacing({row: as_messages(bundle) for row, bundle in bundles.items()})
                rows = decode_all(records.values)
            objects = [row if type(row) is dict else {} for row in rows]
            names = as_names(map(field_of if "." in field else dict.get, objects, repeat(field)))
            owners = np.array([partition_of(name, self._n_models) if name else home for name in names])
        for owner in np.unique(owners).tolist():
            own = np.flatnonzero(owners == owner).tolist()
            for first in range(0, len(own), _ROWS_PER_MESSAGE):
                yield owner, records.take(own[first : first + _ROWS_PER_MESSAGE])
