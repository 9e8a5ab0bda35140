import datetime
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tideturn import BadRecordError, Classifier, ConfigError
from tideturn.pipeline.spec import resolve

MOMENT = datetime.datetime(2018, 1, 31, 13, 15, tzinfo=datetime.UTC).timestamp()
MIDNIGHT = MOMENT - 13.25 * 3600


def seconds(value, **options):
    return resolve({"time": "at"} | options).time_reader().read(value)


@pytest.mark.parametrize(
    "value",
    [
        *("2018-01-31 13:15:00 UTC", "2018-01-31T14:15:00+01:00[Europe/Paris]", "2018-01-31 14:15 Europe/Paris"),
        *("2018/01/31 13:15", "31/01/2018 13:15", "1/31/2018 1:15 PM", "31.01.18 13:15:00,000", "31-Jan-2018 13:15"),
        *("Wed, 31 Jan 2018 08:15:00 -0500", "Wed Jan 31 05:15:00 PST 2018", "31/Jan/2018:15:15:00 +0200"),
        *("January 31, 2018 at 1:15pm", "Wed Jan 31 2018 14:15:00 GMT+0100 (Central European Standard Time)"),
        *("2018-01-31 14:15:00.000 +0100 CET", "2018-01-31 14:15:00+01", "20180131T131500Z", " 2018-01-31T13:15 "),
        *(201801311315, "20180131131500", MOMENT, int(MOMENT) * 10**3, str(int(MOMENT) * 10**9), b"2018-01-31 13:15"),
        *(np.datetime64("2018-01-31T13:15", "ns"), pd.Timestamp("2018-01-31 14:15", tz="Europe/Paris")),
    ],
    ids=repr,
)
def test_a_time_is_read_however_it_was_exported(value):
    assert seconds(value) == MOMENT


@pytest.mark.parametrize(
    "value", [20180131, "20180131", 20180131.0, "2018/1/31", "31 Jan 2018", datetime.date(2018, 1, 31)]
)
def test_a_date_is_its_midnight_in_the_stated_zone(value):
    assert seconds(value, timezone="Europe/Paris") == MIDNIGHT - 3600


@pytest.mark.parametrize(
    "value", [None, "", "NULL", 0, pd.NaT, "0000-00-00 00:00:00", "9999-12-31", "0001-01-01T00:00:00"]
)
def test_a_stand_in_for_no_time_is_missing(value):
    assert math.isnan(seconds(value))


@pytest.mark.parametrize("value", ["01/02/2018", 43131.5, 7, 201801, 20181399, "13:15", "31 Jan", "soon", True, 1e30])
def test_what_could_be_several_times_or_none_is_refused_with_the_key_to_set(value):
    with pytest.raises(BadRecordError, match="time_format"):
        seconds(value)


def test_a_zone_with_several_meanings_needs_the_pipelines_own():
    with pytest.raises(BadRecordError, match="timezone"):
        seconds("2018-01-31 18:45 IST")
    assert seconds("2018-01-31 18:45 IST", timezone="Asia/Kolkata") == MOMENT


@pytest.mark.parametrize(
    ("time_format", "value", "expected"),
    [
        ("day first", "01/02/2018", MIDNIGHT + 86_400),
        ("month first", "01/02/2018", MIDNIGHT - 29 * 86_400),
        ("%d/%m/%Y %H:%M", "01/02/2018 13:15", MOMENT + 86_400),
        ("%d/%m/%Y %H:%M", "2018-01-31T13:15:00Z", MOMENT),
        ("%Y%m", 201802, MIDNIGHT + 86_400),
        ("excel", 43131.5520833333, MOMENT),
        ("epoch", 7, 7),
    ],
)
def test_time_format_settles_it(time_format, value, expected):
    assert seconds(value, time_format=time_format) == expected


@pytest.mark.parametrize("time_format", ["day first", "%d/%m/%Y"])
def test_a_time_that_contradicts_the_format_is_refused(time_format):
    with pytest.raises(BadRecordError, match="does not fit"):
        seconds("01/31/2018", time_format=time_format)


@settings(max_examples=300)
@given(
    st.datetimes(datetime.datetime(1974, 1, 1), datetime.datetime(2060, 1, 1)),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%Y%m%d%H%M%S", "%c", "%d %B %Y, %H:%M:%S"]),
)
def test_a_time_is_read_rightly_or_not_at_all(moment, pattern):
    moment = moment.replace(microsecond=0, tzinfo=datetime.UTC)
    if "/" in pattern and moment.month != moment.day <= 12:
        with pytest.raises(BadRecordError):
            seconds(moment.strftime(pattern))
    else:
        assert seconds(moment.strftime(pattern)) == moment.timestamp()


@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%Y%m%d%H"])
def test_a_column_shows_its_own_format(pattern):
    times = pd.Series(pd.date_range("2018-01-01", periods=900, freq="h"))
    models = [Classifier("vfdt", time="at") for _ in range(2)]
    spelled, typed = (
        model.test_then_train(pd.DataFrame({"at": column}), times.dt.weekday > 4).tolist()
        for model, column in zip(models, (times.dt.strftime(pattern), times), strict=True)
    )
    assert spelled == typed
    assert models[0].predict_one({"at": times[120].strftime(pattern)}) == models[1].predict_one({"at": times[120]})


def test_a_column_that_does_not_show_it_is_refused_before_anything_is_learned():
    model = Classifier("vfdt", time="at")
    with pytest.raises(ConfigError, match="time_format"):
        model.partial_fit([{"at": "01/01/2018"}, {"at": "01/02/2018"}], [0, 1])
    assert model.report()["rows"] == 0
