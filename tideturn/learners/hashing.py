"""Terms: the sparse part of a row.

A row's terms are int64s, followed by zeros. The high bits of each are a hash. The low bits say whether it names the
value of a categorical feature, in full even if that value has no code, or is *loose*: a word, or a field that has no
column.
"""

import numpy as np

from tideturn.learners.base import Ints
from tideturn.learners.compiling import inline_kernel

LOOSE = -1
_SOURCE_BITS = 20
_SOURCE_MASK = (1 << _SOURCE_BITS) - 1


@inline_kernel
def mixed(one: int, other: int) -> int:
    """A hash of two numbers, in their order."""
    bits = np.uint64(one) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(other)
    bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(bits ^ bits >> np.uint64(32)).item()


@inline_kernel
def value_term(feature: int, key: int) -> int:
    return mixed(1, key) & ~_SOURCE_MASK | feature + 2


@inline_kernel
def loose_term(key: int) -> int:
    return value_term(LOOSE, key)


@inline_kernel
def feature_of(term: int) -> int:
    """Or LOOSE."""
    return (term & _SOURCE_MASK) - 2


def side_by_side(blocks: list[Ints]) -> Ints:
    """Each row's terms from all the blocks, with its zeros moved to the end."""
    terms = np.concatenate(blocks, axis=1)
    if len(blocks) > 1:
        terms = np.take_along_axis(terms, np.argsort(terms == 0, axis=1, kind="stable"), axis=1)
    return terms
