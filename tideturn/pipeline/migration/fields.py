"""Format 1 of the spec, the schema and the scores."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Ints
from tideturn.pipeline.features.dictionaries import CODES, COUNTERS, KEYS, SIZE, TIMES_SEEN, sort_entries
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.features.fields import stored_shape
from tideturn.pipeline.input.cells import TEXT_TAG, CellMakers, bits_of, is_missing, tagged
from tideturn.pipeline.input.spellings import plain_text
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.state import State

_SEEN_OFTEN = 1000


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
    words, schema, task = state.metadata["schema"], state.arrays["schema"], state.arrays["task"]
    makers = msgspec.convert(state.metadata["spec"], Spec).cell_makers()
    schema["categories"], schema["classes"] = schema["categories"].copy(), schema["classes"].copy()
    for dictionary, (_, names) in zip(schema["categories"], words["categories"], strict=True):
        _rekey(dictionary, names, makers)
    _rekey(schema["classes"], words["classes"], makers)
    n_classes = len(words["classes"])
    schema["classes"][TIMES_SEEN, :n_classes] = task["confusion"][:, 0] if "confusion" in task else _SEEN_OFTEN
    if "waiting.n_rows" in task:
        task["label_age"] = np.zeros(1, np.int64)
        task["learner_shape"] = np.array([*stored_shape(words).n_values, n_classes])
    if "confusion" in task:
        task["unscored"], task["inherited"] = np.zeros(n_classes, np.int64), np.zeros((n_classes, 3), np.int64)


def _rekey(dictionary: Ints, values: Sequence[Any], makers: CellMakers) -> None:
    """Booleans, amounts, placeholders and long whole numbers have other keys now.

    Where two entries have become one value, as true and 1 have, the later keeps its old key and is never met again.
    """
    size = dictionary[COUNTERS, SIZE]
    keys = dictionary[KEYS, :size]
    for position in np.argsort(dictionary[CODES, :size]):
        value = values[dictionary[CODES, position]]
        cell = makers.cell(value)
        # A long name was stored cut short, and then does not give its own key.
        if not is_missing(cell) and keys[position] in _former_keys(value) and key_of(cell) not in keys:
            keys[position] = key_of(cell)
    sort_entries(dictionary)


def _former_keys(value: Any) -> list[int]:
    word = plain_text(str(value))
    as_text = [bits_of(tagged(TEXT_TAG, spelling)) for spelling in (word, word.lower())]
    return [*as_text, bits_of(float(word))] if word.lstrip("+-").isdecimal() else as_text
