"""The `auto` classifier's per-row kernel."""

from tideturn.learners.base import UNLABELLED, Floats, Ints
from tideturn.learners.blend.label_order import LabelOrder, guess_label, learn_label
from tideturn.learners.blend.pooling import Pools, judge, learn_pools, pool
from tideturn.learners.compiling import entry_kernel, kernel
from tideturn.learners.fallback import Fallback, fall_back

_UNSEEN_SHARE = 1e-50


@kernel
def _exchange_memo(memo: Floats, opinions: Floats, answers: Floats, writing: bool) -> None:
    """Class by class, so that a new class only appends zeros."""
    place = 0
    for c in range(opinions.shape[1]):
        for table in (opinions, answers):
            for line in range(len(table)):
                if writing:
                    memo[place] = table[line, c]
                else:
                    table[line, c] = memo[place]
                place += 1


@kernel
def _heed_age(
    fallback: Fallback, opinions: Floats, n_learners: int, row: Floats, label: int, age: int, late: bool, out: Floats
) -> None:
    """The pools' weights were learned on fresh labels, so on stale ones the blend competes with its own learners."""
    for e in range(n_learners):
        for c in range(len(out)):
            fallback.opinions[e, c] = opinions[e, c]
    fall_back(fallback, row, label, age, late, opinions[n_learners], out)


@entry_kernel
def mix(
    pools: Pools,
    order: LabelOrder,
    fallback: Fallback,
    said: Floats,
    opinions: Floats,
    rows: Floats,
    labels: Ints,
    ages: Ints,
    out: Floats,
    memos: Floats,
    memo_start: int,
) -> None:
    """Blend each row, then learn its label.

    said: the learners' opinions, [row, expert, class]. opinions: scratch, [expert, class].
    ages: of the latest label at each row; empty if they are not known.
    memos: from `memo_start`, the last label, the opinions and the pools' answers; no rows if labels come at once.
    """
    late = len(memos) > 0
    for i in range(len(labels)):
        label, last, answered = labels[i], order.last[0], pools.answers
        if late and label != UNLABELLED:
            last, answered = int(memos[i, memo_start]), pools.recalled
            _exchange_memo(memos[i, memo_start + 1 :], opinions, answered, False)
        else:
            for e in range(said.shape[1]):
                for c in range(said.shape[2]):
                    opinions[e, c] = said[i, e, c]
            guess_label(order, opinions[said.shape[1] :])
        pool(pools, opinions, out[i])
        if len(ages):
            _heed_age(fallback, opinions, said.shape[1], rows[i], label, ages[i], late, out[i])
        if label != UNLABELLED:
            if opinions[len(opinions) - 1, label] > _UNSEEN_SHARE:  # No expert can be blamed for a new class.
                judge(pools.trust, answered, opinions, label, late)
                learn_pools(pools, label)
            learn_label(order, last, label)
        elif late:
            memos[i, memo_start] = last
            _exchange_memo(memos[i, memo_start + 1 :], opinions, answered, True)
