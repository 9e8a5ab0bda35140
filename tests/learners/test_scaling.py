"""Running standardisation."""

import numpy as np
import pytest

from tideturn.learners.scaling import CLIP, COUNT, MEAN, deviation, new_scales, observe, standardised


def observed(values):
    scales = new_scales(1)
    for value in values:
        observe(scales, 0, float(value))
    return scales


@pytest.mark.parametrize("position", [0, 1, 2, 5, 500])
def test_one_wild_value_anywhere_leaves_the_scale_of_the_others(position):
    values = np.random.default_rng(0).normal(1e8, 2, 1000)
    scales = observed(np.insert(values, position, [1e12, np.nan]))
    assert scales[MEAN, 0] == pytest.approx(values.mean(), abs=0.02)
    assert deviation(scales, 0) == pytest.approx(values.std(), rel=0.02)
    assert (standardised(scales, 0, 1e12), standardised(scales, 0, np.nan)) == (CLIP, 0)


def test_a_new_unit_is_followed_even_after_the_column_was_stuck():
    noise = np.random.default_rng(0).normal(size=6000)
    scales = observed(np.r_[noise[:100], np.zeros(100_000), noise[:1000] * 100])
    assert 30 < deviation(scales, 0) < 110


def test_a_smooth_column_is_followed_into_a_smaller_unit():
    wave = 15 + 5 * np.sin(np.arange(5000) / 40)
    assert deviation(observed(np.r_[wave[:4000], wave[4000:] * 1e-3]), 0) == pytest.approx(wave.std() * 1e-3, rel=0.1)


def test_a_constant_column_scores_zero():
    assert standardised(observed([3] * 50), 0, 4.0) == 0


@pytest.mark.parametrize(("factor", "shift"), [(1e-9, 0), (1e-2, 0), (1e3, 0), (1e50, 0), (1, 1e9)])
def test_a_new_unit_or_level_is_found_within_a_few_hundred_values(factor, shift):
    noise = np.random.default_rng(0).normal(size=3400)
    scales = observed(np.r_[noise[:3000], noise[3000:] * factor + shift])
    assert deviation(scales, 0) == pytest.approx(factor, rel=0.2, abs=0)
    assert abs(scales[MEAN, 0] - shift) < 0.3 * factor


@pytest.mark.parametrize(
    "values",
    [
        np.arange(20_000.0),
        np.sin(np.arange(20_000) / 2000),
        np.arange(20_000) % 3000 < 24,
        np.random.default_rng(0).normal(size=20_000).cumsum(),
        np.random.default_rng(0).lognormal(0, 3, 20_000),
    ],
)
def test_a_smooth_rare_or_heavy_tailed_column_never_starts_again(values):
    assert observed(values)[COUNT, 0] > 0.6 * len(values)
