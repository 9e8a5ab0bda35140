import numpy as np
import pytest

from tests.kit import Driver
from tideturn import Regressor
from tideturn.errors import ConfigError

N_ROWS = 12_000


def noisy_line(noise):
    rng = np.random.default_rng(0)
    x, is_hard = rng.normal(size=N_ROWS), rng.random(N_ROWS) < 0.3
    targets = 3 * x + noise * np.where(is_hard, 5, 1) * rng.normal(size=N_ROWS)
    return [{"x": a, "road": "town" if b else "open", "label": y} for a, b, y in zip(x, is_hard, targets, strict=True)]


def ends_and_hits(records, **options):
    driver = Driver(task="regression", learner="linear", **options).send(records)
    ends = np.array([[message["lower"], message["upper"]] for message in driver.predictions], float)
    targets = np.array([record["label"] for record in records])
    return driver, ends, (ends[:, 0] <= targets) & (targets <= ends[:, 1])


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.98])
def test_intervals_cover_their_share_of_hard_rows_and_of_easy_ones(coverage):
    records = noisy_line(1.0)
    driver, ends, hits = ends_and_hits(records, coverage=coverage)
    is_hard, widths = np.array([record["road"] == "town" for record in records])[2000:], np.diff(ends)[2000:, 0]
    assert [hits[2000:][is_hard].mean(), hits[2000:][~is_hard].mean()] == pytest.approx([coverage] * 2, abs=0.03)
    assert widths[is_hard].mean() / widths[~is_hard].mean() == pytest.approx(5, rel=0.2)
    assert driver.pipeline.report()["coverage"] == pytest.approx(hits[~np.isnan(ends[:, 0])].mean())


@pytest.mark.parametrize("delay", [0, 100])
def test_coverage_holds_when_the_noise_changes(delay):
    _, _, hits = ends_and_hits(noisy_line(np.repeat([1, 10, 0.3, 1], N_ROWS // 4)), label_delay=delay)
    assert hits[1000:].mean() == pytest.approx(0.9, abs=0.02)
    assert min(part.mean() for part in np.split(hits, 4)) > 0.8


def test_a_wild_target_does_not_widen_them_for_long():
    records = noisy_line(1.0)
    _, usual, _ = ends_and_hits(records)
    records[1]["label"] = records[5000]["label"] = 1e30
    _, ends, _ = ends_and_hits(records)
    assert np.diff(ends)[5500:].mean() == pytest.approx(np.diff(usual)[5500:].mean(), rel=0.1)


def test_python_gives_them_and_a_target_that_is_never_negative_has_no_negative_end():
    rng = np.random.default_rng(0)
    rows = rng.random((2000, 1))
    assert Regressor("linear").predict_interval_one({0: 1}) is None
    model = Regressor("linear").partial_fit(rows, rng.exponential(1 + rows[:, 0]) ** 2)
    ends, predictions = model.predict_interval(rows), model.predict(rows)
    assert (ends[:, 0] >= 0).all() and (ends[:, 0] <= predictions).all() and (predictions < ends[:, 1]).all()
    assert model.predict_interval_one({0: rows[0, 0]}) == tuple(ends[0])


def test_coverage_is_refused_for_a_classifier():
    with pytest.raises(ConfigError, match="regression"):
        Driver(coverage=0.8)
