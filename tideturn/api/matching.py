"""Matching the columns that a caller passes with those that a model has learned from, as scikit-learn does."""

import functools
import warnings
from collections.abc import Iterable

from tideturn.api.tables import Table
from tideturn.errors import DataError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.features.fields import field_of_column
from tideturn.pipeline.features.histories import HISTORY_COLUMN

_NAMES_SHOWN = 5


def match_columns(table: Table, learned: list[str] | None, pipeline: Pipeline, model: str, learning: bool) -> None:
    """Name the table's columns as the model knows them, or say why that cannot be done.

    `learned` are the columns of the latest table that the model learned from, if there was one.
    """
    if table.names is None:
        return
    if learned is not None:
        were_named = are_names(learned)
        is_positional = not table.is_named or (not were_named and not set(table.names) & set(learned))
        if is_positional and len(table.names) != len(learned):
            raise DataError(
                f"X has {len(table.names)} features, but {model} is expecting {len(learned)} features as input."
            )
        if is_positional and table.is_named != were_named:
            has = "has feature names" if table.is_named else "does not have valid feature names"
            fitted = "with" if were_named else "without"
            _warn(f"X {has}, but {model} was fitted {fitted} feature names. Columns are matched by position.")
            table.names = learned
    sources = _sources(pipeline)
    given = set(table.names)
    missing = [name for name in sources if not _is_given(name, given)]
    if missing and len(missing) == len(sources):
        raise DataError(f"X has none of the fields that {model} has learned from: {_listed(missing)}")
    if missing and not learning:
        problem = f"Feature names seen at fit time, yet now missing: {_listed(missing)}."
        if any(map(functools.partial(_is_given, columns=set(learned or ())), missing)):
            raise DataError(f"{problem} If they are really unknown, pass them as columns of NaN.")
        _warn(problem)


def check_keys(keys: Iterable[object], pipeline: Pipeline, model: str) -> None:
    """For dicts, which may each lack any field, but hardly all."""
    names, sources = set(map(str, keys)), _sources(pipeline)
    if names and sources and not any(_is_given(name, names) for name in sources):
        _warn(f"The input has none of the fields that {model} has learned from: {_listed(sources)}.")


def are_names(columns: list[str]) -> bool:
    return columns != list(map(str, range(len(columns))))


def _sources(pipeline: Pipeline) -> list[str]:
    """The fields of the input that the features come from."""
    spec = pipeline.spec
    deriving = {spec.time, *spec.features}
    filled = {*spec.lag_fields, *filter(HISTORY_COLUMN.search, pipeline.schema.features)}  # From earlier rows.
    features = [
        field_of_column(name)
        for name in pipeline.schema.features
        if name not in filled and pipeline.schema.is_read(name)
    ]
    sources = [stem if (stem := name.rpartition(":")[0]) in deriving else name for name in features]
    return list(dict.fromkeys(sources + spec.entities))


def _is_given(field: str, columns: set[str]) -> bool:
    """Whether a column is the field, or may have it nested inside."""
    return field in columns or ("." in field and _is_given(field.rpartition(".")[0], columns))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=6)
