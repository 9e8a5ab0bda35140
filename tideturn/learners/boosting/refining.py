"""The second stage's per-row kernel: from the first stage's answer to a better one.

The heads of the table each score a row, and one mixer blends their scores with the first stage's into an *offset*.
The trees add to the offset, and a second mixer says how much of that to believe.
"""

from tideturn.learners.base import UNLABELLED, Floats, Ints
from tideturn.learners.boosting.booster import has_work
from tideturn.learners.boosting.learning import learn_row, note_target
from tideturn.learners.boosting.links import (
    EPOCH,
    logarithms,
    softmax,
    warped,
)
from tideturn.learners.boosting.mixers import mix
from tideturn.learners.boosting.parts import (
    BOOSTED,
    CLOCK,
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
    N_HEADS,
    look_up,
    sum_weights,
)
from tideturn.learners.boosting.trees import walk
from tideturn.learners.boosting.views import (
    fill_statistics,
    list_keys,
)
from tideturn.learners.boosting.window import rank_of, shifted
from tideturn.learners.compiling import entry_kernel, inner_kernel
from tideturn.learners.recency import freshness
from tideturn.learners.scaling import is_wild

_MOST_BIAS = 0.2  # As a share of the target's size.
# A memo has a mark, the warp's epoch plus 1, the columns before the features, and then `said`, class by class.
MARK, _EPOCH, _COLUMNS = -7.25e299, 1, 2
FIXED_MEMO = _COLUMNS + FIRST_FEATURE


@inner_kernel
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


@inner_kernel
def _find_offset(stage: Stage, first: Floats) -> None:
    """Fill `said` as far as the offset, and the columns before the features."""
    said, columns, header, unit = stage.said, stage.columns, stage.header[0], stage.units[OFFSET]
    if header["is_regression"]:
        said[FIRST, 0] = warped(stage.warp, first[0])
    else:
        logarithms(first, said[FIRST])
    for head in range(N_HEADS):
        head_scores(stage, head, said[head])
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


@inner_kernel
def _walk_trees(stage: Stage, total: Floats) -> None:
    for column in range(FIRST_FEATURE):
        stage.columns[column] -= stage.booster.window.origins[column]
    walk(stage.booster.trees, stage.columns, total)


@inner_kernel
def _exchange_memo(stage: Stage, memo: Floats, line: int, stop: int, writing: bool) -> None:
    """A class that is newer than the memo has zeros there, and is given no chance."""
    for c in range(stage.said.shape[1]):
        own = memo[FIXED_MEMO + c * N_LINES :]
        for each in range(line, stop):
            if writing:
                own[each] = stage.said[each, c] or 1e-300
            else:
                stage.said[each, c] = own[each] or -14.0


@inner_kernel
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
        final[0] = final_target(stage, out[0])
    else:
        softmax(stage.said[FINAL], final)
    for c in range(len(out)):
        out[c] += share * (final[c] - out[c])


@entry_kernel
def refine(
    stage: Stage,
    rows: Floats,
    terms: Ints,
    truths: Floats,
    weights: Floats,
    ages: Ints,
    out: Floats,
    memos: Floats,
    start: int,
) -> int:
    """Improve the first stage's answers in `out`, and learn each row that has a truth.

    As soon as the trees have work to do, it returns the next row; and otherwise -1 at the end.
    terms, weights, ages and memos may each have no rows.
    """
    said, total, late = stage.said, stage.spare[2], len(memos) > 0
    for i in range(start, len(rows)):
        truth, age = truths[i], ages[i] if len(ages) else 0
        is_learned = truth == truth if stage.header[0]["is_regression"] else truth != UNLABELLED
        if late:
            memos[i, 0] = MARK
        if out[i, 0] == out[i, 0] and (is_learned or late or stage.header[0]["lead"] > -SURE):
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
                learn_row(stage, n_keys, first_loose, score, weights[i] if len(weights) else 1.0, age, late)
        if is_learned and stage.header[0]["is_regression"]:
            note_target(stage, truth)
        if has_work(stage.booster):
            return i + 1
    return -1
