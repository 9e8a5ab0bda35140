"""Raw event streams with late labels: tideturn beside LightGBM and Vowpal Wabbit, by loss and CPU seconds.

Each label is known 100 rows after its row, and the first tenth of a stream is not scored. The loss is the log-loss for
two classes, and the mean absolute error for numbers. tideturn is told only which field is the time. The peers are given
its hour and weekday, LightGBM the time itself too, and both are told which integers are ids.
"""

import argparse
import itertools
import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import tideturn
from benchmarks.timing import print_row

TARGET = "label"
DELAY = 100
N_REFITS = 20
LEAST_PROBABILITY = 1e-6  # One confident mistake must not make a loss infinite.
WARM_UP_ROWS = 3000


class Roles(NamedTuple):
    time: str | None = None
    ids: tuple[str, ...] = ()
    text: str | None = None


# A file that is not listed has no time, ids or free text.
ROLES = {
    "bike_sharing": Roles("datetime"),
    "flights_delay": Roles("sched_dep", ("flight",)),
    "grid_load": Roles("datetime"),
    "hotel_bookings": Roles("booked_on", ("agent", "company")),
    "house_sales": Roles("date", ("zipcode",)),
    "sms_spam": Roles(text="text"),
    "store_demand": Roles("week", ("store_id", "sku_id")),
}


class Stream(NamedTuple):
    path: Path
    roles: Roles
    frame: pd.DataFrame
    positive: str | None  # The second of two classes. It is None if the target is a number.
    truths: np.ndarray  # The targets, or 1 for the positive class and 0 for the other.


class Result(NamedTuple):
    loss: float
    seconds: float


def load(path, name):
    frame = pd.read_csv(path)
    labels = frame[TARGET]
    classes = sorted(labels.unique())
    if len(classes) == 2:
        positive, truths = str(classes[1]), labels == classes[1]
    elif labels.dtype.kind in "fiu":
        positive, truths = None, labels
    else:
        raise SystemExit(f"{path}: `{TARGET}` must hold numbers or two classes, but has {len(classes)} classes")
    return Stream(path, ROLES.get(name, Roles()), frame, positive, truths.to_numpy(float))


def loss(stream, predictions):
    first = len(predictions) // 10
    said, truths = predictions[first:], stream.truths[first:]
    if stream.positive is None:
        return np.abs(said - truths).mean()
    return -np.log(np.maximum(np.where(truths == 1, said, 1 - said), LEAST_PROBABILITY)).mean()


def run_tideturn(stream, learner):
    task = "regression" if stream.positive is None else "classification"
    config = {"task": task, "learner": learner, "target": TARGET, "time": stream.roles.time, "label_delay": DELAY}
    tideturn.backtest(stream.frame[:WARM_UP_ROWS], **config)  # This loads the kernels.
    started = time.process_time()
    result = tideturn.backtest(stream.path, **config)
    seconds = time.process_time() - started
    if result.rejected:
        raise SystemExit(f"{stream.path}: {len(result.rejected)} rows were rejected, such as {result.rejected[0]}")
    if stream.positive is None:
        said = [message["prediction"] for message in result.predictions]
    else:
        said = [(message.get("probabilities") or {}).get(stream.positive, 0.0) for message in result.predictions]
    return Result(loss(stream, np.array(said, float)), seconds)


def peer_features(stream):
    """The fields with the time as seconds, hour and weekday, and with ids and names as categories."""
    features = stream.frame.drop(columns=TARGET)
    if stream.roles.time:
        times = pd.to_datetime(features[stream.roles.time])
        features[stream.roles.time] = (times - times.min()).dt.total_seconds()
        features = features.assign(time_hour=times.dt.hour, time_weekday=times.dt.day_of_week)
    names = [name for name, column in features.items() if name in stream.roles.ids or column.dtype.kind not in "fiu"]
    return features.astype(dict.fromkeys(names, "category"))


def run_refitted(stream):
    """LightGBM, or TF-IDF with logistic regression for text, refitted on all known rows as a nightly job would be."""
    import lightgbm
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    if stream.roles.text:
        # The default penalty is far too strong for TF-IDF's short vectors, and would make this an easy peer to beat.
        features, model = stream.frame[stream.roles.text], make_pipeline(TfidfVectorizer(), LogisticRegression(C=100))
    else:
        kind = lightgbm.LGBMRegressor if stream.positive is None else lightgbm.LGBMClassifier
        features, model = peer_features(stream), kind(n_jobs=1, verbose=-1)
    predictions, started = np.full(len(features), np.nan), time.process_time()
    # The first twentieth that is scored is the third, so no earlier fit is needed.
    for first, end in itertools.pairwise(len(features) * n // N_REFITS for n in range(2, N_REFITS + 1)):
        model.fit(features[: first - DELAY], stream.truths[: first - DELAY])
        rows = features[first:end]
        predictions[first:end] = model.predict(rows) if stream.positive is None else model.predict_proba(rows)[:, 1]
    return Result(loss(stream, predictions), time.process_time() - started)


def vowpal_lines(stream):
    columns = []
    for position, (name, column) in enumerate(peer_features(stream).items()):
        if name == stream.roles.text:
            columns.append([" ".join(re.findall(r"\w+", text.lower())) for text in column])
        elif column.dtype == "category":
            columns.append([f"f{position}={code}" for code in column.cat.codes])
        elif name != stream.roles.time:
            columns.append([f"f{position}:{value}" if value == value else "" for value in column])
    return ["| " + " ".join(cells) for cells in zip(*columns, strict=True)]


def run_vowpal(stream):
    import vowpalwabbit

    lines, signs = vowpal_lines(stream), np.where(stream.truths == 1, "1 ", "-1 ").tolist()
    model = vowpalwabbit.Workspace(loss_function="logistic", link="logistic", quiet=True)
    predictions, started = np.empty(len(lines)), time.process_time()
    for row, line in enumerate(lines):
        predictions[row] = model.predict(line)
        if row >= DELAY:
            model.learn(signs[row - DELAY] + lines[row - DELAY])
    seconds = time.process_time() - started
    model.finish()
    return Result(loss(stream, predictions), seconds)


def cell(result):
    if result is None:
        return ""
    figure = f"{result.loss:,.0f}" if result.loss >= 1000 else f"{result.loss:#.4g}"
    return f"{figure}, {result.seconds:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"the folder of NAME.csv.gz files with a `{TARGET}`")
    parser.add_argument("--streams", nargs="+", help="their names; all by default")
    parser.add_argument("--learners", nargs="*", default=["auto"], help="each must suit the task of every stream")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    paths = {path.name.removesuffix(".csv.gz"): path for path in sorted(arguments.data.glob("*.csv.gz"))}
    if not paths or set(arguments.streams or ()) - paths.keys():
        parser.error(f"{arguments.data} has these streams: {', '.join(paths) or 'none'}")
    learners, has_peers = [f"`{learner}`" for learner in arguments.learners], not arguments.no_peers
    peer_headings = ["LightGBM or TF-IDF", "Vowpal Wabbit", *(f"{name} / best peer" for name in learners)]
    print_row("Stream", *learners, *(peer_headings if has_peers else ()), heading=True)
    ratios = []
    for name in arguments.streams or paths:
        stream = load(paths[name], name)
        ours, peers = [run_tideturn(stream, learner) for learner in arguments.learners], []
        if has_peers:
            peers = [run_refitted(stream), None if stream.positive is None else run_vowpal(stream)]
            ratios.append([result.loss / min(peer.loss for peer in peers if peer) for result in ours])
        print_row(name, *map(cell, ours + peers), *(f"{ratio:.3f}" for ratio in (ratios[-1] if has_peers else ())))
    if has_peers and learners:
        means = np.exp(np.log(ratios).mean(axis=0))
        print_row("Geometric mean", *[""] * (len(learners) + 2), *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
