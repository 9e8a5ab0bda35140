"""Which labels can be learned, as far as that depends on no model."""

import math
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import Floats
from tideturn.pipeline.input.cells import NESTED_TYPES
from tideturn.pipeline.input.spellings import is_in_doubt, plain_text, spelled_number
from tideturn.pipeline.spec import Spec

MAX_LABEL_LENGTH = 1000


def missing_numbers(spec: Spec) -> Floats:
    """Those of the `missing_values` that are numbers, such as -999."""
    numbers = map(spelled_number, sorted(spec.missing_values))
    return np.array([number for number in numbers if number is not None], np.float64)


def label_fault(label: Any, cell: float, lacks_a_number: bool) -> BadRecordError | None:
    if isinstance(label, NESTED_TYPES):
        return BadRecordError("unsupported_value", "the target must be a single value, not an object or array")
    if lacks_a_number:
        doubt = doubt_about(label) or " is not a finite number"
        return BadRecordError("not_a_number", f"the target {quoted(label)}{doubt}")
    if math.isinf(cell):
        return BadRecordError("out_of_range", f"the target {quoted(label)} is infinite, or of no usable type")
    if len(str(label)) > MAX_LABEL_LENGTH:
        return BadRecordError("too_large", f"the label {quoted(label)} is over {MAX_LABEL_LENGTH} characters")
    return None


def doubt_about(value: Any) -> str:
    """The end of a message about a value that is no number, if only its decimal mark is in doubt."""
    is_doubtful = isinstance(value, str) and is_in_doubt(plain_text(value))
    return ', which could be a whole number or a fraction; set `decimal` to "." or ","' * is_doubtful
