"""What the second stage does with a label: it judges its parts by what they said, and teaches each of them."""

from tideturn.learners.base import Ints
from tideturn.learners.boosting.booster import add_row, advance, clear_columns
from tideturn.learners.boosting.links import (
    fit_warp,
    slopes,
    unwarped,
)
from tideturn.learners.boosting.mixers import learn_mix, mix, start_again
from tideturn.learners.boosting.parts import (
    FINAL,
    FIRST,
    FIRST_FEATURE,
    N_LINES,
    OFFSET,
    SURE,
    TO_FINAL,
    TO_OFFSET,
    Stage,
    final_target,
    head_scores,
)
from tideturn.learners.boosting.table import (
    CURVATURE,
    FELT,
    MISS,
    N_HEADS,
    UNIT,
    count_terms,
    learn_weights,
    make_entries,
)
from tideturn.learners.boosting.tiles import fit_grids
from tideturn.learners.boosting.views import (
    N_SOURCES,
    STATISTICS,
    is_review_due,
    note_names,
)
from tideturn.learners.compiling import inner_kernel
from tideturn.learners.hashing import mixed
from tideturn.learners.recency import note_label
from tideturn.learners.scaling import is_wild, observe

_LEAD_RATES = (0.5, 0.2)  # With labels at once, and with late ones.
_ERROR_MEMORY, _GAIN_MEMORY = 1024.0, 2048.0
_LEAST_GAIN, _LABELS_TO_PROVE = 0.005, 256  # Trees that take less than this share off the loss are regrown less often.
_SHARE_OF_HEADS_GAIN = 0.15
_LEAST_UNIT, _MOST_UNIT = (
    1e-12,
    10.0,
)  # Steps are measured in typical errors, so with no limit both could grow for ever.
_WORST_LOSS = 8.0

_EASY_ODDS, _ROWS_PER_EASY_ROW = 6.0, 4  # The odds are a logarithm.


@inner_kernel
def _compare_targets(stage: Stage, truth: float) -> float:
    """How much nearer than the first stage this one came, before the warp and in the first one's typical errors."""
    header, target, first = stage.header[0], unwarped(stage.warp, truth), unwarped(stage.warp, stage.said[FIRST, 0])
    final, rate = final_target(stage, first), 1.0 / min(1.0 + header["n_warped"] / 2, _GAIN_MEMORY)
    rate = rate if header["n_warped"] > 1 else 1.0
    header["size"] += rate * (abs(target) + 1e-200 - header["size"])
    header["first_error"] += rate * (abs(target - first) + 1e-200 - header["first_error"])
    header["first_bias"] += rate * (target - first + 1e-200 - header["first_bias"])
    header["final_bias"] += rate * (target - final + 1e-200 - header["final_bias"])
    return float((abs(target - first) - abs(target - final)) / (header["first_error"] + 1e-200))


@inner_kernel
def _judge(stage: Stage, truth: float, weight: float, late: bool) -> float:
    """Learn how far to believe each part, from what they said at the time. Returns the error that the trees left."""
    header, said, unit, blended, pulls = (
        stage.header[0],
        stage.said,
        stage.units[OFFSET],
        stage.spare[0],
        stage.spare[1],
    )
    first_loss = min(slopes(said[FIRST], truth, unit, pulls)[0], _WORST_LOSS)
    offset_loss = min(slopes(said[OFFSET], truth, unit, pulls)[0], _WORST_LOSS)
    final_loss = min(slopes(said[FINAL], truth, unit, pulls)[0], _WORST_LOSS)
    error = final_loss if unit else pulls[int(truth)]
    advantage = _compare_targets(stage, truth) if unit else first_loss - final_loss
    lead = header["lead"] + _LEAD_RATES[int(late)] * weight * advantage
    header["lead"], rate = min(max(lead, -SURE), SURE), 1.0 / min(header["n_labels"], _GAIN_MEMORY)
    header["loss"] += rate * (weight * first_loss - header["loss"])
    # Where the heads gain much, the first stage has missed much, and the trees are worth their cost too.
    gain = offset_loss - final_loss + _SHARE_OF_HEADS_GAIN * (first_loss - offset_loss)
    header["gain"] += rate * (weight * gain + 1e-30 - header["gain"])
    mix(stage.mixers, TO_OFFSET, said[FIRST], said[:N_HEADS], unit, stage.gaps, blended)
    learn_mix(stage.mixers, TO_OFFSET, stage.gaps, blended, truth, unit, weight, pulls)
    mix(stage.mixers, TO_FINAL, said[OFFSET], said[FIRST:OFFSET], unit, stage.gaps, blended)
    learn_mix(stage.mixers, TO_FINAL, stage.gaps[: OFFSET - FIRST], blended, truth, unit, weight, pulls)
    return float(error)


@inner_kernel
def _learn_heads(stage: Stage, places: Ints, truth: float, weight: float) -> None:
    views, per_head, scores, pulls = stage.views, stage.per_head, stage.spare[0], stage.spare[1]
    for head in range(N_HEADS):
        head_scores(stage, head, scores)
        unit = stage.units[head]
        per_head[CURVATURE, head] = weight * slopes(scores, truth, unit, pulls)[1]
        miss = pulls[0 if unit else int(truth)]
        # Each class has a weight, and only their differences count, so a weight's variance is felt twice.
        per_head[FELT, head] = 1.0 if unit else 2.0
        per_head[MISS, head], per_head[UNIT, head] = weight * miss, unit or 1.0
        for c in range(len(pulls)):
            stage.sums[c * N_HEADS + head] = 1.0 if unit else pulls[c] / miss
    learn_weights(stage.table, places, views.views, views.gains, stage.sums, per_head, views.contrasts)


@inner_kernel
def _is_easy(stage: Stage, label: int) -> bool:
    """Whether both stages were all but sure of the label."""
    for line in (FIRST, FINAL):
        for c in range(stage.said.shape[1]):
            if c != label and stage.said[line, label] - stage.said[line, c] < _EASY_ODDS:
                return False
    return bool(stage.said.shape[1] > 1)


@inner_kernel
def _review_views(stage: Stage) -> None:
    n_labels = stage.header[0]["n_labels"]
    changed = note_names(stage.views, stage.table, n_labels)
    if is_review_due(n_labels):
        fit_grids(stage.views.grids, stage.booster.window.knots[FIRST_FEATURE:], stage.views.is_numeric, n_labels)
    for source in range(N_SOURCES if changed else 0):
        if changed >> source & 1:
            clear_columns(stage.booster, source * len(STATISTICS), (source + 1) * len(STATISTICS))


@inner_kernel
def _note_errors(stage: Stage, truth: float) -> None:
    units, n_warped = stage.units, stage.header[0]["n_warped"]
    for line in range(N_LINES):
        miss = min(abs(truth - stage.said[line, 0]) + _LEAST_UNIT, _MOST_UNIT)
        # A longer memory would keep the large errors of the first rows for too long.
        step = (min(miss, _WORST_LOSS * units[line]) - units[line]) / min(1.0 + n_warped / 4, _ERROR_MEMORY)
        units[line] = units[line] + step if n_warped > 1 else miss


@inner_kernel
def learn_row(stage: Stage, n_keys: int, first_loose: int, truth: float, weight: float, age: int, late: bool) -> None:
    """The scratch arrays have the row's terms, its columns, what was said of it, and the trees' total."""
    header, said, unit, places = stage.header[0], stage.said, stage.units[OFFSET], stage.views.places[:n_keys]
    n_labels = header["n_labels"] = header["n_labels"] + 1
    header["n_warped"] += 1
    # Easy rows teach little and may be nearly all, so one of every few stands for the others.
    if not unit and _is_easy(stage, int(truth)) and not is_review_due(n_labels):
        weight *= _ROWS_PER_EASY_ROW if mixed(1, n_labels) % _ROWS_PER_EASY_ROW == 0 else 0
    if weight:
        error = _judge(stage, truth, weight, late)
        kept = min(max((truth - said[OFFSET, 0]) / unit, -1e6), 1e6) if unit else truth
        add_row(stage.booster, stage.columns, said[OFFSET], kept, weight, error, stage.spare[2])
    _review_views(stage)
    make_entries(stage.table, stage.views.keys[:n_keys], places, first_loose, header["is_regression"], n_labels)
    count_terms(stage.table, places, truth, n_labels)
    if unit:
        _note_errors(stage, truth)
        note_label(stage.recency, 0, min(max((truth - said[0, 0]) / stage.units[0], -4.0), 4.0), age, late)
    else:
        note_label(stage.recency, int(truth), 1.0, age, late)
    if weight:
        _learn_heads(stage, places, truth, weight)
        is_idle = header["gain"] < _LEAST_GAIN * header["loss"] and n_labels > _LABELS_TO_PROVE
        advance(stage.booster, is_idle)


@inner_kernel
def note_target(stage: Stage, target: float) -> None:
    """If the warp changes, the scores so far are on another scale, and this stage must prove itself again."""
    wild, restarted = is_wild(stage.target_scales, 0, target), observe(stage.target_scales, 0, target)
    if (restarted or not wild) and fit_warp(stage.warp, target, restarted):
        stage.header[0]["n_warped"], stage.header[0]["lead"] = 0, -SURE
        start_again(stage.mixers)
