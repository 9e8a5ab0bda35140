"""Text to hashed terms: its words and its pairs of neighbouring words, in any script."""

import functools
import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Ints
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.hashing import loose_term, mixed
from tideturn.pipeline.input.cells import FALSE_BITS, TRUE_BITS, CellMakers, as_json_value, bits_of, is_text

MAX_TERMS_OF_A_TEXT = 1024
_MAX_CHARACTERS = 8 * MAX_TERMS_OF_A_TEXT
_LONGEST_NUMBER = 40  # In characters.

_SPACE, _LETTER, _DIGIT, _ALONE = range(4)
# Scripts that put no space between words: Thai and Lao, Myanmar, Khmer, kana, and the Chinese characters.
# Each of their characters stands alone, so that pairs of neighbours do the work of words.
_UNSPACED = ((0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF))
_N_LISTED = 0x20000  # All characters past these are Chinese, or of no use.
_KINDS = {"L": _LETTER, "M": _LETTER, "N": _DIGIT, "S": _ALONE}
_TELLING_PUNCTUATION = "!?#@%/"
_SHORTEST_CODE = 3  # A number of this many digits is also known by its length, as a telephone number would be.
_PROSE = re.compile(
    r"\b[^\W\d_]{2,}\W+[^\W\d_]{2,}\b|\b[^\W\d_]{2}\w*\s+[^\W\d_]{2}|[^\x00-\x7f]\s+[^\x00-\x7f]|["
    + "".join(f"{chr(low)}-{chr(high)}" for low, high in _UNSPACED)
    + "]{4}"
)


def has_words(text: str) -> bool:
    """Whether it has two words in a row, which an id or a date has not."""
    return bool(_PROSE.search(text))


def as_texts(values: Sequence[Any], makers: CellMakers) -> list[str]:
    """A number, a boolean or a gap has no words even if it is spelled as text, since readers differ in that."""
    texts = [as_json_value(value) if isinstance(value, bytes) else value for value in values]
    return [
        text if isinstance(text, str) and (len(text) > _LONGEST_NUMBER or _is_words(makers.cell(text))) else ""
        for text in texts
    ]


def _is_words(cell: float) -> bool:
    return is_text(cell) and bits_of(cell) not in (TRUE_BITS, FALSE_BITS)


def word_terms(field: int, texts: Sequence[str]) -> Ints:
    """[text, term], padded with zeros. `field` is the key of the field's name."""
    texts = [unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold() for text in texts]
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    encoding = f"utf-32-{'le' if sys.byteorder == 'little' else 'be'}"
    characters = np.frombuffer("".join(texts).encode(encoding, "surrogatepass"), np.uint32)
    terms = np.zeros((len(texts), min(3 * lengths.max(initial=0), MAX_TERMS_OF_A_TEXT)), np.int64)
    return terms[:, : _split(field, characters, lengths, _character_kinds(), terms)]


@functools.cache
def _character_kinds() -> NDArray[np.uint8]:
    kinds = np.array([_KINDS.get(unicodedata.category(chr(code))[0], _SPACE) for code in range(_N_LISTED)], np.uint8)
    for low, high in _UNSPACED:
        kinds[low : high + 1] = _ALONE
    kinds[[*map(ord, _TELLING_PUNCTUATION), -1]] = _ALONE
    return kinds


@entry_kernel
def _split(field: int, characters: NDArray[np.uint32], lengths: Ints, kinds: NDArray[np.uint8], terms: Ints) -> int:
    """Returns the most terms that a text has."""
    widest = end = 0
    for i in range(len(lengths)):
        place, end, n_terms, previous = end, end + lengths[i], 0, 0
        while place < end and n_terms + 3 <= terms.shape[1]:
            word, first, kind = field, place, kinds[min(characters[place], len(kinds) - 1)]
            while place < end and kinds[min(characters[place], len(kinds) - 1)] == kind:
                word, place = mixed(word, np.int64(characters[place]).item()), place + 1
                if kind == _ALONE:
                    break
            if kind == _SPACE:
                continue
            terms[i, n_terms], n_terms = loose_term(word), n_terms + 1
            if kind == _DIGIT and place - first >= _SHORTEST_CODE:
                word = mixed(~field, place - first)
                terms[i, n_terms], n_terms = loose_term(word), n_terms + 1
            if previous:
                terms[i, n_terms], n_terms = loose_term(mixed(previous, word)), n_terms + 1
            previous = word
        widest = max(widest, n_terms)
    return widest
