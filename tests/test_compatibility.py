import subprocess
import sys

import numpy as np
import pytest
from river import datasets, evaluate, metrics, preprocessing
from sklearn import base, model_selection, pipeline
from sklearn.datasets import make_blobs, make_regression
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tideturn import Classifier, Clusterer, Regressor, load


@pytest.mark.parametrize(("metric", "key"), [(metrics.Accuracy, "accuracy"), (metrics.ROCAUC, "pr_auc")])
def test_rivers_evaluation_agrees_with_our_own_scores(metric, key):
    model = Classifier("linear")
    score = evaluate.progressive_val_score(datasets.Phishing(), model, metric(), show_memory=True)
    assert score.get() == pytest.approx(model.report()[key], abs=0.002 if key == "accuracy" else 0.05)


def test_the_other_classes_and_rivers_pipelines_work_too():
    model = Regressor("linear")
    score = evaluate.progressive_val_score(datasets.TrumpApproval(), model, metrics.MAE())
    assert score.get() == pytest.approx(model.report()["mae"])
    scaled = preprocessing.StandardScaler() | Classifier("vfdt")
    assert evaluate.progressive_val_score(datasets.Phishing(), scaled.clone(), metrics.Accuracy()).get() > 0.8
    X, y = make_blobs(1500, centers=[[0, 0], [9, 9]], random_state=0)
    rows = [({"a": a, "b": b}, label) for (a, b), label in zip(X.tolist(), y.tolist(), strict=True)]
    assert evaluate.progressive_val_score(rows, Clusterer("kmeans", k=2), metrics.AdjustedRand()).get() > 0.9


def test_river_may_be_imported_after_the_model_is_made():
    script = (
        "import tideturn, sys; model = tideturn.Classifier('vfdt'); assert 'river' not in sys.modules;"
        "from river import datasets, evaluate, metrics;"
        "print(evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script])) > 0.8


def test_scikit_learn_can_fit_clone_search_and_score(tmp_path):
    X, y = make_blobs(1500, centers=[[0, 0], [9, 9], [0, 9]], random_state=0)
    steps = pipeline.make_pipeline(StandardScaler(), Classifier("vfdt", ignore=["none"]))
    search = model_selection.GridSearchCV(steps, {"classifier__grace_period": [50, 100]}, scoring="neg_log_loss", cv=2)
    assert search.fit(X, y).best_estimator_.score(X, y) > 0.99
    assert search.best_estimator_.fit(X[:100], y[:100])[-1].report()["rows"] == 100
    search.best_estimator_[-1].save(tmp_path / "model")
    assert base.clone(load(tmp_path / "model")).get_params()["ignore"] == ["none"]
    found = pipeline.make_pipeline(StandardScaler(), Clusterer("kmeans", k=3)).fit_predict(X)
    assert adjusted_rand_score(y, found) > 0.99
    sparse = pipeline.make_pipeline(OneHotEncoder(), Classifier("linear")).fit(np.c_[y], y)
    assert sparse.score(np.c_[y], y) == 1
    X, y = make_regression(600, 5, random_state=0)
    assert (
        min(model_selection.cross_val_score(pipeline.make_pipeline(StandardScaler(), Regressor("linear")), X, y)) > 0.99
    )
