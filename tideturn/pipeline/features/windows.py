"""One entity's recent events, from which counts and sums over windows of time are read.

The events are a linked list of *buckets*, the latest in time first. A bucket holds one event, so counts are exact,
until an entity has too many. Then neighbours are merged, as in an exponential histogram, and a bucket across the
edge of a window counts in proportion. All the entities of a table take their buckets from one pool.
"""

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, kernel

# The columns of the pool. The count is followed by a sum for each number.
NEXT, FIRST, LAST, COUNT = range(4)
# Line 0 is no bucket. It ends each list, and holds the head of the free list and the number of lines in use.
END, _FREE, N_LINES = 0, NEXT, COUNT

MAX_BUCKETS = 64
_MIN_BUCKETS = 8  # These are kept however old they are, so that a late row can find the event before it.
_DROPS_PER_ROW = 2  # More than a row adds, but so few that wild times cannot wipe out a history.


def new_pool() -> Floats:
    pool = np.zeros((1, COUNT + 1))
    pool[END, N_LINES] = 1
    return pool


@inline_kernel
def has_free_bucket(pool: Floats, most_lines: int) -> bool:
    return bool(pool[END, _FREE] != END or pool[END, N_LINES] < most_lines)


@kernel
def release(pool: Floats, bucket: int) -> int:
    """Put a bucket on the free list, and return the one that followed it."""
    following = int(pool[bucket, NEXT])
    pool[bucket, NEXT], pool[END, _FREE] = pool[END, _FREE], bucket
    return following


@kernel
def read_windows(pool: Floats, bucket: int, time: float, windows: Floats, totals: Floats) -> float:
    """Add to `totals`, which is [count or sum, window], the events after `time - window` and not after `time`.

    Returns the time since the latest event that is not after `time`, or NaN.
    """
    since = np.nan
    while bucket != END:
        first, last = pool[bucket, FIRST], pool[bucket, LAST]
        if first <= time:
            if since != since:
                since = time - last if last <= time else (last - first) / (2 * pool[bucket, COUNT])
            for w in range(len(windows)):
                start = time - windows[w]
                if last > start:
                    is_inside = first > start and last <= time
                    share = 1.0 if is_inside else (min(last, time) - max(first, start)) / (last - first)
                    for part in range(len(totals)):
                        totals[part, w] += share * pool[bucket, COUNT + part]
        bucket = int(pool[bucket, NEXT])
    return since


@kernel
def add_event(pool: Floats, head: int, time: float, numbers: Floats) -> int:
    """Returns the list's head. The pool must have a free bucket."""
    newer, bucket = END, head
    while bucket != END and pool[bucket, FIRST] > time:
        newer, bucket = bucket, int(pool[bucket, NEXT])
    if bucket == END or pool[bucket, LAST] < time:
        older, bucket = bucket, int(pool[END, _FREE])
        if bucket == END:
            bucket = int(pool[END, N_LINES])
            pool[END, N_LINES] += 1
        else:
            pool[END, _FREE] = pool[bucket, NEXT]
        pool[bucket, NEXT], pool[bucket, FIRST], pool[bucket, LAST] = older, time, time
        for column in range(COUNT, pool.shape[1]):
            pool[bucket, column] = 0.0
        if newer == END:
            head = bucket
        else:
            pool[newer, NEXT] = bucket
    pool[bucket, COUNT] += 1
    for j in range(len(numbers)):
        pool[bucket, COUNT + 1 + j] += numbers[j] if numbers[j] == numbers[j] else 0.0
    return head


@inline_kernel
def _merge_closest(pool: Floats, head: int, now: float, windows: Floats) -> None:
    """In a list with one bucket too many, merge the neighbours that span the least of the next window they leave."""
    best, least, bucket = head, np.inf, head
    for _ in range(MAX_BUCKETS):
        older, window = int(pool[bucket, NEXT]), 0.0
        for window in windows:
            if pool[bucket, LAST] > now - window:
                break
        share = (pool[bucket, LAST] - pool[older, FIRST]) / window
        if share < least:
            best, least = bucket, share
        bucket = older
    older = int(pool[best, NEXT])
    pool[best, FIRST] = pool[older, FIRST]
    for column in range(COUNT, pool.shape[1]):
        pool[best, column] += pool[older, column]
    pool[best, NEXT] = release(pool, older)


@kernel
def trim(pool: Floats, head: int, now: float, windows: Floats) -> int:
    """Bring a list that has just gained an event back within its bounds, and return its head. `windows` are sorted.

    While there is room, events stay for twice the longest window, so that a row which comes late still finds its own.
    """
    longest = windows[len(windows) - 1]
    for _ in range(_DROPS_PER_ROW):
        newer, oldest, n_buckets = END, head, 1
        while pool[oldest, NEXT] != END:
            newer, oldest, n_buckets = oldest, int(pool[oldest, NEXT]), n_buckets + 1
        is_over = n_buckets > MAX_BUCKETS
        if n_buckets > _MIN_BUCKETS and pool[oldest, LAST] <= now - (1 if is_over else 2) * longest:
            pool[newer, NEXT] = release(pool, oldest)
            continue
        if is_over and pool[head, FIRST] > now + 2 * longest and pool[int(pool[head, NEXT]), FIRST] > now + longest:
            head = release(pool, head)  # Times in the far future would otherwise fill the list.
        elif is_over:
            _merge_closest(pool, head, now, windows)
        break
    return head
