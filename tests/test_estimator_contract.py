"""scikit-learn's contract, and prediction from several threads."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import tideturn
from tideturn import Classifier, Clusterer, DataError, Regressor
from tideturn.learners.registry import LEARNERS

_ONE_STEP = "A heavy row is one step of an online learner, and its copies are several, in another shuffled order."
EXEMPT = {
    "check_do_not_raise_errors_in_init_or_set_params": "A wrong setting is reported at once, as in River.",
    "check_sample_weight_equivalence_on_dense_data": _ONE_STEP,
    "check_sample_weight_equivalence_on_sparse_data": _ONE_STEP,
}
MODELS = [Classifier(), Classifier("vfdt"), Classifier("linear"), Regressor(), Regressor("linear"), Clusterer()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_check_estimator_passes(model):
    results = check_estimator(model, expected_failed_checks=EXEMPT, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 3)), columns=["z", "b", "a"])


def test_a_frame_and_its_values_are_matched_by_position_with_a_warning(frame, tmp_path):
    y = frame["z"] > 0
    Classifier("linear").fit(frame, y).save(tmp_path / "model")
    named, unnamed = tideturn.load(tmp_path / "model"), Classifier("linear").fit(frame.to_numpy(), y)
    assert (named.feature_names_in_.tolist(), named.n_features_in_) == (["z", "b", "a"], 3)
    assert not hasattr(unnamed, "feature_names_in_")
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert named.score(frame.to_numpy(), y) == named.score(frame[["a", "b", "z"]], y) > 0.97
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert unnamed.score(frame, y) > 0.97
    with pytest.warns(UserWarning, match="none of the fields"):
        unnamed.predict_one({"z": 1.0})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame.drop(columns="z"), "missing: 'z'"),
        (lambda frame: frame.rename(columns={"z": "Z"}), "missing: 'z'"),
        (lambda frame: frame.add_prefix("new_"), "none of the fields"),
        (lambda frame: frame.to_numpy()[:, :2], "expecting 3 features"),
        (lambda frame: frame[["z", "z", "b", "a"]], "two columns"),
    ],
)
def test_other_columns_than_were_fitted_are_refused(frame, change, cause):
    model = pickle.loads(pickle.dumps(Classifier("linear").fit(frame, frame["z"] > 0)))
    with pytest.raises(DataError, match=cause):
        model.predict(change(frame))


def test_a_model_of_dicts_takes_frames_by_name_and_no_arrays(frame):
    model = Classifier("linear").partial_fit(frame.to_dict("records"), frame["z"] > 0)
    assert model.score(frame, frame["z"] > 0) > 0.97
    with pytest.raises(DataError, match="none of the fields"):
        model.predict(frame.to_numpy())
    with pytest.warns(UserWarning, match="missing: 'a'"):
        model.predict(frame[["z", "b"]])


def test_columns_that_are_no_features_may_be_left_out_and_new_ones_may_come(frame):
    model = Regressor("linear", ignore=["b"]).fit(frame[["z", "b"]], frame["z"])
    assert model.score(frame[["z"]], frame["z"]) > 0.99
    assert model.partial_fit(frame, frame["z"]).n_features_in_ == 3


def test_a_batch_is_not_predicted_before_anything_is_learned():
    with pytest.raises(NotFittedError):
        Classifier().predict([[1.0]])


def test_a_fit_that_fails_names_the_row_and_keeps_the_earlier_model(frame):
    model = Classifier("linear").fit(frame, frame["z"] > 0)
    with pytest.raises(tideturn.BadRecordError, match="row 17: 'a' is infinite"):
        model.fit(frame.assign(a=np.where(frame.index == 17, np.inf, 0)), frame["z"] < 0)
    assert model.score(frame, frame["z"] > 0) > 0.97


@pytest.mark.parametrize(("task", "learner"), [(task, name) for task in list(LEARNERS)[:2] for name in LEARNERS[task]])
def test_fit_on_rows_sorted_by_label_is_as_good_as_on_any_order(task, learner):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    y = X[:, 0] + X[:, 1] + rng.normal(0, 0.3, len(X))
    kind, y = (Classifier, y > 0) if task == "classification" else (Regressor, y)
    unsorted, by_label = (
        kind(learner).fit(X[rows], y[rows]).score(X[6000:], y[6000:]) for rows in (slice(6000), y[:6000].argsort())
    )
    assert by_label > max(0.75, unsorted - 0.04)


@pytest.mark.parametrize(
    "model", [Classifier("vfdt"), Classifier(), Regressor("linear"), Clusterer("kmeans")], ids=repr
)
def test_threads_that_predict_get_the_answers_that_one_thread_gets(frame, model):
    model.partial_fit(frame, (frame["z"] > 0).astype(int))
    rows, interval = frame.to_dict("records"), sys.getswitchinterval()
    ask = getattr(model, "predict_proba_one", model.predict_one)
    expected, whole = list(map(ask, rows)), model.predict(frame)

    def differences(step):
        answers = [ask(row) for row in rows[::step]]
        return (answers != expected[::step]) + (model.predict(frame) != whole).sum()

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(differences, [1, -1, 2, -2] * 3)) == 0
    finally:
        sys.setswitchinterval(interval)
