import numpy as np
import pytest

from tests.kit import Driver
from tideturn.errors import ConfigError

N_ROWS, RATE = 40_000, 0.02


def drifting_payments():
    """The share of fraud jumps about between a fifth of the budget and five times it."""
    rng = np.random.default_rng(0)
    x, base = rng.normal(size=N_ROWS), np.repeat([-5.5, -3.5, -7.5, -5.0], N_ROWS // 4)
    labels = rng.random(N_ROWS) < 1 / (1 + np.exp(-base - 2 * x))
    return [{"x": a, "label": y} for a, y in zip(x.tolist(), labels.tolist(), strict=True)]


def flags_of(driver):
    return np.array([message["prediction"] is True for message in driver.predictions])


@pytest.mark.parametrize(
    "options", [{"learner": "linear"}, {"learner": "vfdt"}, {"learner": "linear", "label_delay": 300}]
)
def test_the_flagged_share_holds_over_every_span_and_goes_to_the_likeliest_rows(options):
    records = drifting_payments()
    flags = flags_of(Driver(alert_rate={"true": RATE}, **options).send(records))[2000:]
    in_spans = np.convolve(flags, np.ones(round(200 / RATE)), "valid")
    assert in_spans.min() >= 160 and in_spans.max() <= 240
    assert np.median([record["x"] for record, flag in zip(records[2000:], flags, strict=True) if flag]) > 1.9


@pytest.mark.parametrize("options", [{}, {"label_delay": 50}, {"horizon": 5}])
def test_batches_and_restarts_change_no_flag_and_flags_change_no_probability(options):
    records, options = drifting_payments()[:5000], options | {"learner": "linear"}
    whole, pieces = (Driver(alert_rate={"true": RATE}, **options) for _ in range(2))
    for first in range(0, len(records), 333):
        pieces.send(records[first : first + 333]).save_and_load()
    assert pieces.predictions == whole.send(records).predictions and pieces.fingerprint() == whole.fingerprint()
    plain = Driver(**options).send(records).predictions
    assert [each["probabilities"] for each in plain] == [each["probabilities"] for each in whole.predictions]


def test_a_late_label_scores_the_decision_that_was_published():
    records = drifting_payments()[:8000]
    driver = Driver(learner="linear", alert_rate={"true": RATE}, horizon=5).send(records)
    flags, labels = flags_of(driver)[:-5], np.array([record["label"] for record in records[5:]])
    name, _, n_predicted, n_right = driver.pipeline.task.commonest_classes()[1]
    assert (name, n_predicted, n_right) == ("true", flags.sum(), (flags & labels).sum())


def test_a_class_cannot_have_a_threshold_too():
    with pytest.raises(ConfigError, match="both"):
        Driver(alert_rate={"true": 0.1}, thresholds={"true": 0.5})
