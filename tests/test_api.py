import copy

import numpy as np
import pandas as pd
import pytest

import tideturn
from tideturn import Classifier
from tideturn.generators import Stream


def test_frames_records_and_lists_give_the_same_predictions():
    frame = pd.DataFrame(Stream("stagger", noise=0.1).columns(2000)).drop(columns="concept")
    labels = frame.pop("label")
    frame["number"] = pd.array(np.where(labels == 1, 3, None), "Int64")
    frame["flag"], frame["size"] = frame["colour"] == "red", frame["size"].astype("category")
    frame = frame[sorted(frame.columns)]
    inputs = [frame, frame.to_dict("records"), frame.to_numpy().tolist()]
    from_frame, *others = (Classifier().test_then_train(rows, labels).tolist() for rows in inputs)
    assert others == [from_frame, from_frame]


def test_predict_proba_has_a_column_for_each_sorted_class():
    model = Classifier().partial_fit([[0.0], [10.0], [0.1], [10.1]] * 50, ["z", "a"] * 100)
    assert model.classes_.tolist() == ["a", "z"]
    assert model.predict_proba([[0.0], [10.0]]).round().tolist() == [[0, 1], [1, 0]]
    assert model.predict(np.zeros((0, 1))).shape == (0,)


def test_a_bad_row_raises_and_says_what_was_kept():
    model = Classifier(numeric=["0"])
    with pytest.raises(tideturn.BadRecordError, match=r"row 2: '0' is numeric.*before it were learned"):
        model.partial_fit([[1], [2], ["x"], [3]], [0, 1, 0, 1])
    with pytest.raises(tideturn.BadRecordError, match="infinite"):
        model.learn_one({0: np.inf}, 1)
    assert model.report()["rows"] == model.report()["labelled"] == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Classifier("vfdtt"), "did you mean 'vfdt'"),
        (lambda: Classifier("vfdt", grace_priod=1), "did you mean 'grace_period'"),
        (lambda: Classifier("vfdt", delta=2), "delta"),
        (lambda: Classifier().partial_fit([[1], [2]], [1]), "2 rows, but y has 1"),
        (lambda: Classifier().fit(np.zeros(3), [0, 1, 0]), "2 dimension"),
    ],
)
def test_a_mistake_names_its_cause(call, cause):
    with pytest.raises(tideturn.TideturnError, match=cause):
        call()


def test_changes_hold_the_events_of_the_latest_call():
    rows = np.random.default_rng(0).normal(size=(4000, 1))
    model = Classifier().partial_fit(rows, (rows[:, 0] > 0) ^ (np.arange(4000) >= 3000))
    assert [3000 < change["row"] < 3100 for change in model.changes] == [True]


def test_a_subclass_of_dict_is_read_through_its_own_methods():
    class Tenfold(dict):
        def items(self):
            return [(key, 10 * value) for key, value in super().items()]

    model = tideturn.Regressor("linear")
    for number in range(30):
        model.learn_one({"x": float(number)}, 2.0 * number)
        model.predict_one({"x": 0.5})
    assert model.predict_one(Tenfold(x=0.5)) == model.predict([Tenfold(x=0.5)])[0] == pytest.approx(10, abs=0.1)


def test_a_copy_keeps_only_the_parameters_that_were_given():
    model = copy.deepcopy(Classifier("vfdt", tau=0.5, max_classes=9))
    assert model.get_params() == {"learner": "vfdt", "tau": 0.5, "max_classes": 9}
    assert repr(copy.deepcopy(Classifier("vfdt")).set_params(learner="linear")) == "Classifier('linear')"


def test_a_shape_that_a_learner_cannot_hold_is_refused():
    with pytest.raises(tideturn.ConfigError, match="lower max_features"):
        Classifier("rules", max_features=40_000, numeric=[f"f{number}" for number in range(33_000)])
