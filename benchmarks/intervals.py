"""Prediction intervals on real regression streams, beside a rolling quantile of the same model's residuals.

The interval score is the width plus the distance by which the target falls outside, times 2 / (1 - coverage).
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import tideturn
from benchmarks.timing import print_row

TIME_FIELDS = {"bike_sharing": "datetime", "house_sales": "date", "store_demand": "week", "grid_load": "datetime"}
DELAY, COVERAGE, WINDOWS = 100, 0.9, (200, 1000, 5000)


def interval_score(targets, lower, upper):
    outside = np.maximum(lower - targets, 0) + np.maximum(targets - upper, 0)
    return (upper - lower + 2 / (1 - COVERAGE) * outside)[len(targets) // 10 :].mean()


def rolling_score(targets, predictions, window):
    known = pd.Series(targets - predictions).shift(DELAY + 1).rolling(window, min_periods=20)
    ends = (predictions + known.quantile(level).to_numpy() for level in ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2))
    return interval_score(targets, *ends)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of NAME.csv.gz files")
    parser.add_argument("--learner", default="auto")
    arguments = parser.parse_args()
    print_row("Stream", "Coverage", "Worst tenth", "Interval score", "Best rolling quantile's", heading=True)
    for name, time in TIME_FIELDS.items():
        frame = pd.read_csv(arguments.data / f"{name}.csv.gz")
        config = {"task": "regression", "learner": arguments.learner, "time": time, "label_delay": DELAY}
        said = pd.DataFrame(tideturn.backtest(frame, target="label", **config).predictions)
        targets = frame["label"].to_numpy()
        predictions, lower, upper = said[["prediction", "lower", "upper"]].to_numpy(float).T
        inside = ((lower <= targets) & (targets <= upper))[~np.isnan(lower)]
        rolling = min(rolling_score(targets, predictions, window) for window in WINDOWS)
        shares = inside.mean(), min(map(np.mean, np.array_split(inside, 10)))
        scores = interval_score(targets, lower, upper), rolling
        print_row(name, *(f"{share:.1%}" for share in shares), *(f"{score:,.1f}" for score in scores))


if __name__ == "__main__":
    main()
