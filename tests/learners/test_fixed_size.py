"""What every learner with `has_fixed_size` must do."""

import numpy as np
import pytest

from tideturn.learners.base import NO_MEMOS, UNLABELLED, Shape
from tideturn.learners.registry import LEARNERS, create_group_learner, group_learner_type

N_MODELS, N_ROWS = 5, 2000
CASES = [
    (task, name, {})
    for task in ("classification", "regression")
    for name in LEARNERS[task]
    if group_learner_type(task, name).has_fixed_size
] + [
    ("regression", "linear", {"max_rls_inputs": 0}),
    ("regression", "linear", {"intercept": False, "l1": 0.01}),
    ("regression", "compact", {"max_rls_inputs": 1, "max_categories": 6}),
    ("classification", "linear", {"batch_size": 3}),
]


def shaped(task, name, settings, *shapes):
    learner = create_group_learner(task, name, settings)
    for shape in shapes:
        learner.reshape(shape)
    return learner


def line_of(learner):
    return np.frombuffer(b"".join(array.tobytes() for array in learner.state().values()))


def stream(task, n_values):
    rng = np.random.default_rng(0)
    rows = np.zeros((N_ROWS, len(n_values)))
    for feature, n_codes in enumerate(n_values):
        rows[:, feature] = rng.integers(n_codes, size=N_ROWS) if n_codes else rng.normal(size=N_ROWS)
    targets, is_labelled = rows.sum(axis=1) + rng.normal(size=N_ROWS), rng.random(N_ROWS) < 0.8
    rows[rng.random(rows.shape) < 0.05] = np.nan
    if task == "regression":
        return rows, np.where(is_labelled, targets, np.nan)
    return rows, np.where(is_labelled, targets.astype(np.int64) % 3, UNLABELLED)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("n_values", [(), (0, 8, 0, 0, 4), (0,) * 30])
@pytest.mark.parametrize(("task", "name", "settings"), CASES)
def test_a_table_of_states_equals_separate_learners_bit_for_bit(task, name, settings, n_values, is_late):
    shape, rng = Shape(n_values, 3 * (task == "classification")), np.random.default_rng(1)
    runner, *learners = (shaped(task, name, settings, shape) for _ in range(N_MODELS + 1))
    (rows, truths), slots = stream(task, n_values), rng.integers(N_MODELS, size=N_ROWS)
    states, outputs = np.stack([line_of(each) for each in learners]), np.zeros((N_ROWS, max(shape.n_classes, 1)))
    memos = rng.random((N_ROWS, runner.memo_width)) if is_late else NO_MEMOS
    expected, expected_memos, untouched = outputs.copy(), memos.copy(), line_of(runner)
    runner.run_each(states, slots, rows, truths, outputs, memos)
    for i, slot in enumerate(slots):
        one = rows[i : i + 1], truths[i : i + 1], expected[i : i + 1]
        learners[slot].run_late(*one, expected_memos[i : i + 1]) if is_late else learners[slot].run(*one)
    assert outputs.tobytes() == expected.tobytes() and memos.tobytes() == expected_memos.tobytes()
    assert states.tobytes() == b"".join(line_of(each).tobytes() for each in learners)
    assert line_of(runner).tobytes() == untouched.tobytes()


@pytest.mark.parametrize(("task", "name", "settings"), CASES)
def test_every_item_takes_eight_bytes(task, name, settings):
    for array in shaped(task, name, settings, Shape((0, 8), 2)).state().values():
        assert all(np.dtype(kind).itemsize == 8 for _, kind in array.dtype.descr)


def test_the_width_does_not_depend_on_whether_least_squares_was_once_given_up():
    case, shapes = ("regression", "linear", {"max_megabytes": 0.001, "max_rls_inputs": 18}), [(19,), (19, 0)]
    direct, grown = shaped(*case, Shape(shapes[1])), shaped(*case, *map(Shape, shapes))
    assert len(direct.fits) and not len(shaped(*case, Shape(shapes[0])).fits)
    assert len(line_of(grown)) == len(line_of(direct))
    grown.restore(direct.state() | {"fits": np.zeros((0, 3, 0))})
    assert len(line_of(grown)) == len(line_of(direct))
