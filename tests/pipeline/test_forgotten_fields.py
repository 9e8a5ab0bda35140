"""An id or a date that the user forgot to ignore."""

import numpy as np
import pandas as pd
import pytest

from tideturn import Classifier, Clusterer, Regressor
from tideturn.generators import Stream

N_ROWS = 8000
COUNT = np.arange(N_ROWS)
FORGOTTEN = {
    "row number": COUNT + 10**6,
    "epoch": 1_700_000_000 + COUNT * 7 // 3,
    "token": [f"u{number:x}" for number in np.random.default_rng(0).integers(2**60, size=N_ROWS)],
    "date": (np.datetime64("2024-01-01") + COUNT // 20).astype(str).tolist(),
}


def described(model, stream, **extra):
    frame = pd.DataFrame(Stream(stream, period=10**9).columns(N_ROWS)).drop(columns="concept")
    return model.partial_fit(frame.drop(columns="label").assign(**extra), frame["label"]).describe()


@pytest.mark.parametrize("kind", FORGOTTEN)
def test_the_default_classifier_keeps_its_accuracy_and_its_cap(kind):
    clean, found = described(Classifier(), "sea"), described(Classifier(), "sea", extra=FORGOTTEN[kind])
    assert found["accuracy"] > clean["accuracy"] - 0.01 and found["state_bytes"] < 15e6


@pytest.mark.parametrize("kind", ["row number", "token", "date"])
def test_the_default_regressor_keeps_its_error(kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(N_ROWS, 3)), columns=list("abc"))
    y = 2 * frame["a"] + np.sin(2 * frame["b"]) + rng.normal(0, 0.3, N_ROWS)
    clean, found = (Regressor().partial_fit(X, y).report() for X in (frame, frame.assign(extra=FORGOTTEN[kind])))
    assert found["mae"] < 1.05 * clean["mae"]


@pytest.mark.parametrize("kind", ["row number", "epoch"])
@pytest.mark.parametrize("learner", ["clustream", "kmeans"])
def test_clusters_leave_out_a_field_that_counts_up(learner, kind):
    model = Clusterer(learner)
    found = described(model, "blobs", extra=FORGOTTEN[kind])
    assert found["adjusted_rand"] > 0.99 and found["changes"] == 0
    assert "'extra' only counts up" in found["warnings"][0]
    wanted = Clusterer(learner, numeric=["extra"])
    assert len({c["center"]["extra"] for c in described(wanted, "blobs", extra=FORGOTTEN[kind])["clusters"]}) > 1


def test_a_field_that_is_only_sorted_stays_and_so_do_counts_with_nothing_else():
    rng = np.random.default_rng(0)
    prices = np.sort(rng.normal(50_000 * rng.integers(3, size=300), 300).round())
    found = Clusterer("kmeans", k=2).fit(np.c_[prices, np.zeros(300)]).describe()
    assert len(found["clusters"]) == 2 and not found["warnings"]
    assert len(Clusterer("kmeans", k=3).fit(np.c_[COUNT, 2 * COUNT][:300]).clusters()) == 3
