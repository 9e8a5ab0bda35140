"""River's counterpart of each learner, and the script that its users would write: `river_peers.py NAME CSV SECONDS`.

It imports nothing of ours, and of River only what the model needs, so that it starts as fast as a user's own.
"""

import pkgutil
import sys
import time

# The class, its settings, and whether it needs scaled numbers.
MODELS = {
    "tree": ("tree:HoeffdingTreeClassifier", {}, False),
    "adaptive tree": ("tree:HoeffdingAdaptiveTreeClassifier", {"seed": 1}, False),
    "forest": ("forest:ARFClassifier", {"seed": 1}, False),
    "k-NN": ("neighbors:KNNClassifier", {}, True),
    "softmax": ("linear_model:SoftmaxRegression", {}, True),
    "regression forest": ("forest:ARFRegressor", {"seed": 1}, False),
    "regression k-NN": ("neighbors:KNNRegressor", {}, True),
    "linear regression": ("linear_model:LinearRegression", {}, True),
    "CluStream": ("cluster:CluStream", {"seed": 1}, True),
    "DenStream": ("cluster:DenStream", {"n_samples_init": 100}, True),
    "DBSTREAM": ("cluster:DBSTREAM", {}, True),
    "STREAMKMeans": ("cluster:STREAMKMeans", {"seed": 1}, True),
    "KMeans": ("cluster:KMeans", {"seed": 1}, True),
}


def create(name, is_categorical=False):
    place, settings, needs_numbers = MODELS[name]
    needs_numbers |= is_categorical and "regression" in name  # Its leaves are linear.
    if is_categorical and not needs_numbers:
        settings = settings | {"nominal_attributes": [f"x{number}" for number in range(10)]}
    model = pkgutil.resolve_name(f"river.{place}")(**settings)
    if not needs_numbers:
        return model
    return (
        pkgutil.resolve_name(f"river.preprocessing:{'OneHotEncoder' if is_categorical else 'StandardScaler'}")() | model
    )


def run_for(model, pairs, seconds):
    """The rows done, and their CPU time. The clock is read seldom enough to cost nothing."""
    started, n_done, next_look = time.process_time(), 0, 4
    for n_done, (row, target) in enumerate(pairs, 1):
        model.predict_one(row)
        model.learn_one(row, target)
        if n_done == next_look:
            next_look += 4 + n_done // 8
            if time.process_time() - started > seconds:
                break
    return n_done, time.process_time() - started


def main(name, path, seconds):
    from river import stream

    with open(path) as file:
        names, first = next(file).strip().split(","), next(file)
    is_categorical = first.startswith("v")
    converters = {} if is_categorical else dict.fromkeys(names, float)
    converters["label"] = float if "regression" in name else int
    pairs = stream.iter_csv(path, target="label", converters=converters)
    if ",," in first or first.startswith(","):
        converters |= dict.fromkeys(names[:-1], lambda text: float(text) if text else None)
        pairs = stream.iter_csv(path, target="label", converters=converters, drop_nones=True)
    print(*run_for(create(name, is_categorical), pairs, float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
