"""The second stage's per-row kernel: from the first stage's answer to a better one.

The heads of the table each score a row, and one mixer blends their scores with the first stage's into an *offset*.
The trees add to the offset, and a second mixer says how much of that to believe.
"""

from typing import NamedTuple

import numpy as np

from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.boosting.booster import Booster, add_row, advance, clear_columns
from tideturn.learners.boosting.links import (
    EPOCH,
    HIGHEST,
    LOWEST,
    fit_warp,
    logarithms,
    slopes,
    softmax,
    unwarped,
    warped,
)
from tideturn.learners.boosting.mixers import Mixers, learn_mix, mix, start_again
from tideturn.learners.boosting.table import (
    CORRECTING,
    CURVATURE,
    FELT,
    MISS,
    N_HEADS,
    UNIT,
    Table,
    count_terms,
    learn_weights,
    look_up,
    make_entries,
    sum_weights,
)
from tideturn.learners.boosting.tiles import fit_grids
from tideturn.learners.boosting.trees import walk
from tideturn.learners.boosting.views import (
    N_SOURCES,
    N_STATISTICS,
    STATISTICS,
    Views,
    fill_statistics,
    is_review_due,
    list_keys,
    note_names,
)
from tideturn.learners.boosting.window import Singles, rank_of, shifted
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.recency import Recency, freshness, note_label
from tideturn.learners.scaling import is_wild, observe

# Lines of `said`, [line, class or 1]. The heads come first. The second mixer's experts are the two that follow them.
FIRST, BOOSTED, OFFSET, FINAL = range(N_HEADS, N_HEADS + 4)
N_LINES = FINAL + 1
TO_OFFSET, TO_FINAL = range(2)  # The mixers.
# The trees' columns: the statistics, the count of labels, the offset, the heads' and the first stage's gaps from it,
# and then the features.
CLOCK = N_STATISTICS
FIRST_FEATURE = CLOCK + 3 + N_HEADS
# A memo has a mark, the warp's epoch plus 1, the columns before the features, and then `said`, class by class.
MARK, _EPOCH, _COLUMNS = -7.25e299, 1, 2
FIXED_MEMO = _COLUMNS + FIRST_FEATURE

SURE = 4.0  # The lead at which one stage answers alone.
_LEAD_RATES = (0.5, 0.2)  # With labels at once, and with late ones.
_ERROR_MEMORY, _GAIN_MEMORY = 1024.0, 2048.0
_LEAST_GAIN, _LABELS_TO_PROVE = 0.005, 256  # Trees that take less than this share off the loss are regrown less often.
_SHARE_OF_HEADS_GAIN = 0.15
_LEAST_UNIT, _MOST_UNIT = (
    1e-12,
    10.0,
)  # Steps are measured in typical errors, so with no limit both could grow for ever.
_WORST_LOSS = 8.0
_MOST_BIAS = 0.2  # As a share of the target's size.

HEADER = np.dtype(
    [
        ("is_regression", "i8"),
        ("n_labels", "i8"),
        ("n_warped", "i8"),  # Labels since the warp last changed.
        ("lead", "f8"),  # How much better than the first stage this one has lately done.
        ("loss", "f8"),  # Of the first stage, lately.
        # Recent means in the target's own unit: its size, the first stage's absolute error, and each stage's error.
        *((name, "f8") for name in ("size", "first_error", "first_bias", "final_bias")),
        ("gain", "f8"),  # What the trees have lately taken off the loss.
    ]
)


class Stage(NamedTuple):
    header: Records
    units: Floats  # [line]: each one's typical error. All 0 for classes.
    warp: Floats
    target_scales: Floats
    recency: Recency
    mixers: Mixers
    views: Views
    table: Table
    booster: Booster
    # Scratch.
    said: Floats
    columns: Singles
    ranks: Ints  # [feature]
    gaps: Floats  # [expert, class or 1]
    spare: Floats  # [3, class or 1]
    sums: Floats  # [class or 1, head], flat.
    per_head: Floats  # [MISS to DOUBT, head]


@inline_kernel
def _read_row(stage: Stage, row: Floats, terms: Ints) -> tuple[int, int]:
    window, views = stage.booster.window, stage.views
    for f in range(len(row)):
        stage.columns[FIRST_FEATURE + f] = shifted(window, FIRST_FEATURE + f, row[f])
        if views.is_numeric[f]:
            stage.ranks[f] = rank_of(window, FIRST_FEATURE + f, stage.columns[FIRST_FEATURE + f])
    n_keys, first_loose = list_keys(views, row, terms, stage.ranks)
    look_up(stage.table, views.keys[:n_keys], views.places)
    sum_weights(stage.table, views.places[:n_keys], views.views, views.gains, stage.sums)
    return n_keys, first_loose


@inline_kernel
def _head_scores(stage: Stage, head: int, scores: Floats) -> None:
    for c in range(len(scores)):
        scores[c] = stage.sums[c * N_HEADS + head] + (stage.said[FIRST, c] if head == CORRECTING else 0.0)


@inline_kernel
def _find_offset(stage: Stage, first: Floats) -> None:
    """Fill `said` as far as the offset, and the columns before the features."""
    said, columns, header, unit = stage.said, stage.columns, stage.header[0], stage.units[OFFSET]
    if header["is_regression"]:
        said[FIRST, 0] = warped(stage.warp, first[0])
    else:
        logarithms(first, said[FIRST])
    for head in range(N_HEADS):
        _head_scores(stage, head, said[head])
    mix(stage.mixers, TO_OFFSET, said[FIRST], said[:N_HEADS], unit, stage.gaps, said[OFFSET])
    # With classes, the trees see the odds of the likeliest against the first; with two, always those of the second.
    likeliest = min(1, said.shape[1] - 1)
    for c in range(2, said.shape[1]):
        likeliest = c if said[OFFSET, c] > said[OFFSET, likeliest] else likeliest
    offset = said[OFFSET, likeliest] - (0.0 if unit else said[OFFSET, 0])
    columns[CLOCK], columns[CLOCK + 1] = header["n_labels"], offset
    for line in range(FIRST + 1):
        columns[CLOCK + 2 + line] = (said[line, likeliest] - (0.0 if unit else said[line, 0]) - offset) / (unit or 1.0)
    fill_statistics(stage.views, stage.table, offset, unit, columns)


@inline_kernel
def _walk_trees(stage: Stage, total: Floats) -> None:
    for column in range(FIRST_FEATURE):
        stage.columns[column] -= stage.booster.window.origins[column]
    walk(stage.booster.trees, stage.columns, total)


@inline_kernel
def _exchange_memo(stage: Stage, memo: Floats, line: int, stop: int, writing: bool) -> None:
    """A class that is newer than the memo has zeros there, and is given no chance."""
    for c in range(stage.said.shape[1]):
        own = memo[FIXED_MEMO + c * N_LINES :]
        for each in range(line, stop):
            if writing:
                own[each] = stage.said[each, c] or 1e-300
            else:
                stage.said[each, c] = own[each] or -14.0


@inline_kernel
def _final_target(stage: Stage, first: float) -> float:
    """Only the first stage can follow a trend, so only it may lead beyond the targets so far."""
    warp = stage.warp
    return float(min(max(unwarped(warp, stage.said[FINAL, 0]), min(warp[LOWEST], first)), max(warp[HIGHEST], first)))


@inline_kernel
def _compare_targets(stage: Stage, truth: float) -> float:
    """How much nearer than the first stage this one came, before the warp and in the first one's typical errors."""
    header, target, first = stage.header[0], unwarped(stage.warp, truth), unwarped(stage.warp, stage.said[FIRST, 0])
    final, rate = _final_target(stage, first), 1.0 / min(1.0 + header["n_warped"] / 2, _GAIN_MEMORY)
    rate = rate if header["n_warped"] > 1 else 1.0
    header["size"] += rate * (abs(target) + 1e-200 - header["size"])
    header["first_error"] += rate * (abs(target - first) + 1e-200 - header["first_error"])
    header["first_bias"] += rate * (target - first + 1e-200 - header["first_bias"])
    header["final_bias"] += rate * (target - final + 1e-200 - header["final_bias"])
    return float((abs(target - first) - abs(target - final)) / (header["first_error"] + 1e-200))


@inline_kernel
def _answer(stage: Stage, age: int, out: Floats) -> None:
    """`out` has the first stage's answer, and moves towards this one's as far as that has earned."""
    header, final = stage.header[0], stage.spare[0]
    share = (0.5 + 0.5 * header["lead"] / SURE) * freshness(stage.recency, age, not header["is_regression"])
    if not header["n_labels"] or share <= 0:
        return
    if header["is_regression"]:
        if is_wild(stage.target_scales, 0, out[0]):  # This stage has learned no such target.
            return
        # Absolute errors are least at the median, which for a skewed target is so low that totals would mislead.
        first, bias = abs(header["first_bias"]), abs(header["final_bias"])
        if bias > max(first, _MOST_BIAS * header["size"]):
            share = min(share, max(_MOST_BIAS * header["size"] - first, 0.0) / (bias - first))
        final[0] = _final_target(stage, out[0])
    else:
        softmax(stage.said[FINAL], final)
    for c in range(len(out)):
        out[c] += share * (final[c] - out[c])


@inline_kernel
def _judge(stage: Stage, truth: float, weight: float, late: bool) -> float:
    """Learn how far to believe each part, from what they said at the time. Returns the error that the trees left."""
    header, said, unit, mixed, pulls = stage.header[0], stage.said, stage.units[OFFSET], stage.spare[0], stage.spare[1]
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
    mix(stage.mixers, TO_OFFSET, said[FIRST], said[:N_HEADS], unit, stage.gaps, mixed)
    learn_mix(stage.mixers, TO_OFFSET, stage.gaps, mixed, truth, unit, weight, pulls)
    mix(stage.mixers, TO_FINAL, said[OFFSET], said[FIRST:OFFSET], unit, stage.gaps, mixed)
    learn_mix(stage.mixers, TO_FINAL, stage.gaps[: OFFSET - FIRST], mixed, truth, unit, weight, pulls)
    return float(error)


@inline_kernel
def _learn_heads(stage: Stage, n_keys: int, first_loose: int, truth: float, weight: float) -> None:
    header, views, scores, pulls = stage.header[0], stage.views, stage.spare[0], stage.spare[1]
    per_head = stage.per_head
    for head in range(N_HEADS):
        _head_scores(stage, head, scores)
        unit = stage.units[head]
        per_head[CURVATURE, head] = weight * slopes(scores, truth, unit, pulls)[1]
        miss = pulls[0 if unit else int(truth)]
        # Each class has a weight, and only their differences count, so a weight's variance is felt twice.
        per_head[MISS, head], per_head[UNIT, head], per_head[FELT, head] = (
            weight * miss,
            unit or 1.0,
            1.0 if unit else 2.0,
        )
        for c in range(len(pulls)):
            stage.sums[c * N_HEADS + head] = 1.0 if unit else pulls[c] / miss
    places = views.places[:n_keys]
    make_entries(stage.table, views.keys[:n_keys], places, first_loose, header["is_regression"], header["n_labels"])
    learn_weights(stage.table, places, views.views, views.gains, stage.sums, per_head, views.contrasts)
    count_terms(stage.table, places, truth, header["n_labels"])


@inline_kernel
def _learn(stage: Stage, n_keys: int, first_loose: int, truth: float, weight: float, age: int, late: bool) -> None:
    header, said, units, total = stage.header[0], stage.said, stage.units, stage.spare[2]
    header["n_labels"] += 1
    header["n_warped"] += 1
    error, unit = _judge(stage, truth, weight, late), units[OFFSET]
    kept = min(max((truth - said[OFFSET, 0]) / unit, -1e6), 1e6) if unit else truth
    add_row(stage.booster, stage.columns, said[OFFSET], kept, weight, error, total)
    changed = note_names(stage.views, stage.table, header["n_labels"])
    if is_review_due(header["n_labels"]):
        fit_grids(stage.views.grids, stage.booster.window.knots[FIRST_FEATURE:], stage.views.is_numeric)
    for source in range(N_SOURCES if changed else 0):
        if changed >> source & 1:
            clear_columns(stage.booster, source * len(STATISTICS), (source + 1) * len(STATISTICS))
    is_idle = header["gain"] < _LEAST_GAIN * header["loss"] and header["n_labels"] > _LABELS_TO_PROVE
    advance(stage.booster, FIRST_FEATURE, unit != 0, is_idle, changed != 0)
    for line in range(N_LINES if unit else 0):
        miss = min(abs(truth - said[line, 0]) + _LEAST_UNIT, _MOST_UNIT)
        # A longer memory would keep the large errors of the first rows for too long.
        memory = min(1.0 + header["n_warped"] / 4, _ERROR_MEMORY) if header["n_warped"] > 1 else 1.0
        units[line] += (min(miss, _WORST_LOSS * units[line] if header["n_warped"] > 1 else miss) - units[line]) / memory
    _learn_heads(stage, n_keys, first_loose, truth, weight)
    if unit:
        note_label(stage.recency, 0, min(max((truth - said[0, 0]) / units[0], -4.0), 4.0), age, late)
    else:
        note_label(stage.recency, int(truth), 1.0, age, late)


@inline_kernel
def _screen(stage: Stage, target: float) -> bool:
    """Count a target, and say whether it is fit to be learned."""
    wild, restarted = is_wild(stage.target_scales, 0, target), observe(stage.target_scales, 0, target)
    if (restarted or not wild) and fit_warp(stage.warp, target, restarted):
        stage.header[0]["n_warped"], stage.header[0]["lead"] = 0, -SURE
        start_again(stage.mixers)
    return not wild


@entry_kernel
def refine(
    stage: Stage, rows: Floats, terms: Ints, truths: Floats, weights: Floats, ages: Ints, out: Floats, memos: Floats
) -> None:
    """Improve the first stage's answers in `out`, and learn each row that has a truth.

    terms, weights, ages and memos may each have no rows.
    """
    said, total, late = stage.said, stage.spare[2], len(memos) > 0
    for i in range(len(rows)):
        truth, age = truths[i], ages[i] if len(ages) else 0
        is_learned = truth == truth if stage.header[0]["is_regression"] else truth != UNLABELLED
        if late:
            memos[i, 0] = MARK
        if out[i, 0] == out[i, 0]:
            n_keys, first_loose = _read_row(stage, rows[i], terms[i] if len(terms) else stage.ranks[:0])
            # A row that was predicted under another warp, or before there was a second stage, is scored anew.
            if late and is_learned and memos[i, _EPOCH] == stage.warp[EPOCH] + 1:
                for column in range(FIRST_FEATURE):
                    stage.columns[column] = memos[i, _COLUMNS + column]
                _exchange_memo(stage, memos[i], 0, N_LINES, False)
                _walk_trees(stage, total)
            else:
                _find_offset(stage, out[i])
                for column in range(FIRST_FEATURE if late else 0):
                    memos[i, _COLUMNS + column] = stage.columns[column]
                _walk_trees(stage, total)
                unit = stage.units[OFFSET]
                for c in range(len(total)):
                    said[BOOSTED, c] = said[OFFSET, c] + total[c] * (unit or 1.0)
                mix(stage.mixers, TO_FINAL, said[OFFSET], said[FIRST:OFFSET], unit, stage.gaps, said[FINAL])
                _answer(stage, age, out[i])
                if late:
                    memos[i, _EPOCH] = stage.warp[EPOCH] + 1
                    _exchange_memo(stage, memos[i], 0, N_LINES, True)
            is_regression = stage.header[0]["is_regression"]
            if is_learned and not (is_regression and is_wild(stage.target_scales, 0, truth)):
                score = warped(stage.warp, truth) if is_regression else truth
                _learn(stage, n_keys, first_loose, score, weights[i] if len(weights) else 1.0, age, late)
        if is_learned and stage.header[0]["is_regression"]:
            _screen(stage, truth)
