"""Features from earlier rows as an analyst would build them in pandas, which is the oracle for their values."""

import numpy as np
import pandas as pd


def signed_log(values):
    return np.sign(values) * np.log1p(np.abs(values))


def history_columns(frame, entity, numbers=(), categories=(), windows=("10m", "1h", "1d"), time="at"):
    """The rows may be in any order of time. With no `time`, the windows are numbers of rows."""
    rows = frame[frame[entity].notna()]
    rows = rows.assign(_row=rows.index, _time=rows[time] if time else rows.index, _one=1.0)
    each = rows.groupby(entity)
    pairs = rows[[entity, "_row", "_time"]].merge(rows, on=entity, suffixes=("", "_then"))
    pairs = pairs[(pairs["_row_then"] < pairs["_row"]) & (pairs["_time_then"] <= pairs["_time"])]
    ages, dated = pairs["_time"] - pairs["_time_then"], rows.index[rows["_time"].notna()]
    columns = {"log_events": signed_log(each.cumcount().clip(upper=100))}
    columns[f"log_{'seconds' if time else 'rows'}_since"] = signed_log(ages.groupby(pairs["_row"]).min())
    for name, field in {"log_count": "_one", **{f"{number}:log_sum": number for number in numbers}}.items():
        for window in windows:
            length, label = (pd.Timedelta(window.replace("d", "D")).total_seconds(), window) if time else (window, "")
            sums = pairs[ages < length].groupby("_row")[field].sum().reindex(dated, fill_value=0)
            columns[f"{name}_{label or f'{window}_rows'}"] = signed_log(sums)
    for number in numbers:
        logs = signed_log(rows[number].dropna())
        usual = logs.groupby(rows[entity]).transform(lambda own: own.ewm(alpha=0.02).mean().shift())
        spread = logs.groupby(rows[entity]).transform(
            lambda own: own.ewm(alpha=0.02, min_periods=3).std(bias=True).shift()
        )
        columns[f"{number}:vs_usual"], columns[f"{number}:zscore"] = (
            logs - usual,
            ((logs - usual) / spread).clip(-10, 10),
        )
    for category in categories:
        given = rows[rows[category].notna()]
        columns[f"{category}:is_new"] = 1.0 - given.duplicated([entity, category])[given.duplicated(entity)]
    return pd.DataFrame(columns).reindex(frame.index).add_prefix(f"{entity}:")


def value_at(frame, column, seconds_back, key=None, tolerance=0):
    """Each row's value of a column in the row of the same key that is so much earlier, or NaN."""
    wanted = frame.assign(at=frame["at"] - seconds_back, _row=frame.index).drop(columns=column).sort_values("at")
    known = frame[["at", column, *filter(None, [key])]].sort_values("at")
    found = pd.merge_asof(wanted, known, on="at", by=key, direction="nearest", tolerance=tolerance)
    return found.set_index("_row")[column].reindex(frame.index)
