"""What a change of policy does to the columns that a model already has.

A field whose type or rule has changed is *retired*: what was learned of it no longer applies, so its column stays
empty from then on, and the field gets a new one.
"""

from collections.abc import Collection
from typing import Any

from tideturn.pipeline.features.fields import field_of_column
from tideturn.pipeline.spec import Spec


def retired_names(features: list[str], categorical: Collection[str], stored: Spec, spec: Spec) -> dict[str, str]:
    """The new name of each column that is retired."""
    declared, declared_before = spec.declared_fields, stored.declared_fields
    return {
        name: f"{name} (retired, column {column})"
        for column, name in enumerate(features)
        if declared.get(name, name in categorical) != (name in categorical)
        or _number_rule(spec, name) != _number_rule(stored, name)
        or (name not in declared and (field := field_of_column(name)) in declared and field not in declared_before)
    }


def unread_columns(features: list[str], retired: Collection[str], stored: Spec, spec: Spec) -> list[int]:
    """Those that had values under the stored policy, and will have no more."""
    return [
        column
        for column, name in enumerate(features)
        if name in retired or (stored.is_feature(field := field_of_column(name)) and not spec.is_feature(field))
    ]


def _number_rule(spec: Spec, name: str) -> Any:
    """The rule under `features` that changes the field's own values, if there is one."""
    return None if (rule := spec.features.get(name)) == "ip" else rule
