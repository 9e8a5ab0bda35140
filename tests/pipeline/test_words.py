"""Free text, in any script and from every reader."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tideturn import Classifier, ConfigError
from tideturn.pipeline.features.words import MAX_TERMS_OF_A_TEXT, as_texts, has_words, word_terms
from tideturn.pipeline.spec import resolve

# A sentence, and its words. Where a script has no spaces, each character is one.
SENTENCES = {
    "Latin": ("Cafe\u0301 au LAIT, café!", ["café", "au", "lait", "café", "!"]),
    "Cyrillic": ("Привет, большой МИР", ["привет", "большой", "мир"]),
    "Arabic": ("مرحبا، أيها العالم", ["مرحبا", "أيها", "العالم"]),
    "Hindi": ("नमस्ते प्यारी दुनिया।", ["नमस्ते", "प्यारी", "दुनिया"]),
    "Chinese": ("你好。世界", list("你好世界")),
    "Thai": ("สวัสดีโลก", list("สวัสดีโลก")),
}
FIRST_LETTERS = {"Latin": 0x61, "Cyrillic": 0x430, "Arabic": 0x628, "Hindi": 0x915, "Chinese": 0x4E00, "Thai": 0xE01}
MASK = 2**64 - 1


def mixed(one, other):
    bits = (one * 0x9E3779B97F4A7C15 + other) & MASK
    for _ in range(2):
        bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93 & MASK
    return bits ^ bits >> 32


def plain_terms(field, words):
    hashes = []
    for word in words:
        hashes.append(field)
        for character in word:
            hashes[-1] = mixed(hashes[-1], ord(character))
    return sorted(mixed(1, key) >> 20 << 20 | 1 for key in hashes + [mixed(*pair) for pair in pairwise(hashes)])


@pytest.mark.parametrize("script", SENTENCES)
def test_the_terms_are_the_words_and_their_pairs(script):
    sentence, words = SENTENCES[script]
    terms = word_terms(7, ["", sentence, "a much longer text, which makes the others be padded"])
    assert not terms[0].any()
    assert sorted(term & MASK for term in terms[1].tolist() if term) == plain_terms(7, words)


def messages(script, n_rows):
    """Five common words each and, in spam, one of three others."""
    rng, space = np.random.default_rng(0), "" if script in ("Chinese", "Thai") else " "
    words = ["".join(chr(FIRST_LETTERS[script] + k) for k in rng.integers(18, size=4)) for _ in range(43)]
    is_spam = rng.random(n_rows) < 0.4
    picks = [rng.permutation([*rng.integers(3, 43, 5), rng.integers(3) if spam else 3]) for spam in is_spam]
    return [space.join(words[k] for k in pick) for pick in picks], is_spam


@pytest.mark.parametrize("script", SENTENCES)
def test_free_text_is_learned_with_no_config(script):
    texts, is_spam = messages(script, 2000)
    said = Classifier().test_then_train(pd.DataFrame({"body": texts}), is_spam)
    assert np.mean(said[-500:] == is_spam[-500:]) > 0.9


def test_words_with_digits_in_them_are_words_but_ids_and_dates_are_not():
    assert has_words("win10 ipv6") and has_words("see you")
    assert not any(map(has_words, ["u3fa9c1", "2024-01-31 13:15", "31 Jan 2018", "SW1A 1AA"]))


READERS = {
    "frame": ("body", lambda texts: pd.DataFrame({"body": texts})),
    "Arrow": ("body", lambda texts: pa.table({"body": texts})),
    "nested": ("mail.body", lambda texts: [{"mail": {"body": text}} for text in texts]),
    "struct": ("mail.body", lambda texts: pa.table({"mail": [{"body": text} for text in texts]})),
    "objects": ("0", lambda texts: np.array(texts, object)[:, None]),
    "positions": ("0", lambda texts: [{0: text} for text in texts]),
    "bytes": ("body", lambda texts: [{"body": text and text.encode()} for text in texts]),
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_the_words_that_single_rows_give(reader):
    (name, container), (texts, is_spam) = READERS[reader], messages("Latin", 200)
    texts[5], texts[6] = None, "N/A"
    batched, single = Classifier("boost", text=[name]), Classifier("boost", text=[name])
    batched.partial_fit(container(texts), is_spam)
    for text, label in zip(texts, is_spam.tolist(), strict=True):
        single.learn_one({name: text}, label)
    probes = [{name: f"{text} new"} for text in texts[10:30]]
    chances = batched.predict_proba(probes)
    assert chances.tolist() == single.predict_proba(probes).tolist() and len(set(chances[:, 0])) > 10


def test_what_a_reader_may_turn_into_a_number_or_a_gap_has_no_words():
    values = ["12345", 12345, "true", True, "N/A", None, "no 12345"]
    assert as_texts(values, resolve({}).cell_makers()) == [""] * 6 + ["no 12345"]


def test_a_text_field_rejects_nothing_and_a_long_text_has_bounded_terms():
    model = Classifier("boost", text=["body"])
    model.partial_fit([{"body": text} for text in ("1,234", "Infinity", 5.5, "word " * 200_000)], [0, 1, 0, 1])
    assert [field["name"] for field in model.describe()["fields"]] == ["body"]
    assert MAX_TERMS_OF_A_TEXT - 3 < word_terms(7, ["word " * 200_000]).shape[1] <= MAX_TERMS_OF_A_TEXT


@pytest.mark.parametrize("learner", ["linear", "river.tree:HoeffdingTreeClassifier"])
def test_text_is_refused_by_a_learner_that_reads_no_words(learner):
    with pytest.raises(ConfigError, match="`auto` or `boost`"):
        Classifier(learner, text=["body"])
