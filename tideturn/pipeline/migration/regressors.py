"""Format 1 of the regressors and their scores."""

import numpy as np

from tideturn.learners.base import Arrays
from tideturn.learners.linear.bounds import new_bounds
from tideturn.learners.recency import new_recency, recency_state
from tideturn.learners.scaling import new_scales, observe
from tideturn.pipeline.migration import scales
from tideturn.pipeline.state import State
from tideturn.pipeline.tasks.number_scores import TALLY, error_cap


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
    scales.migrate(state)
    learner, task = state.arrays["learner"], state.arrays["task"]
    if "curves.lines" in learner:
        learner |= {"curves.target_scales": new_scales(1), "residual_scales": new_scales(1), "swing": np.zeros(1)}
        learner |= recency_state(new_recency(1)) | {"bounds": new_bounds()}
    if "tallies" in task and "absolute_errors" in (task["tallies"].dtype.names or ()):
        _migrate_scores(task)


def _migrate_scores(task: Arrays) -> None:
    """The targets' scale comes from the recent ones. Sums that an absurd error has swamped are estimated anew."""
    old, tallies, target_scales = task["tallies"], np.zeros(1, TALLY), new_scales(1)
    for name in old.dtype.names or ():
        tallies[name] = old[name]
    task["tallies"], task["target_scales"], tally = tallies, target_scales, tallies[0]
    tally["averaged"], n_scored = tally["labelled"], int(tally["scored"])
    recent = tally["recent"][:n_scored]
    if not n_scored:
        return
    for target in np.roll(recent[:, 3], -n_scored).tolist():
        observe(target_scales, 0, target)
    cap = error_cap(target_scales)
    recent[:, :3] = recent[:, :3].clip(-cap, cap)
    for predictor in np.flatnonzero(tally["squared_errors"] > n_scored * cap**2):
        # The last value's errors are a measure of the others' where an outlier has pushed all of theirs to the cap.
        usual = np.median(np.abs(recent[:, :3]), axis=0)
        error = usual[predictor] if usual[predictor] < cap else usual.min()
        tally["absolute_errors"][predictor] = cap + n_scored * error
        tally["squared_errors"][predictor] = cap**2 + n_scored * error**2
        tally["capped"] = 1
