"""One group's own model as a pipeline in its own right, to be shown or saved."""

from typing import Any

import msgspec
import numpy as np

from tideturn.errors import TideturnError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.features.dictionaries import enter, new_dictionaries
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.features.fields import field_of_column
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.series import COUNT
from tideturn.pipeline.groups.features import GroupTransforms, keys_by_feature, own_names, split_scalings
from tideturn.pipeline.groups.records import N_SCORED, NEW_STANDING, SERVED_LOSS, Group, gather
from tideturn.pipeline.spec import resolve


def scores_of_group(pipeline: Pipeline, name: str) -> dict[str, Any]:
    """Of the answers that its rows were given, by either model."""
    standing, headline = gather([_group(pipeline, name)], "standing", NEW_STANDING)[0], pipeline.task.headline
    if not standing[N_SCORED]:
        return {"scored": 0}
    loss = float(standing[SERVED_LOSS] / standing[N_SCORED])
    return {"scored": int(standing[N_SCORED]), headline: loss if pipeline.schema.has_numeric_target else 1 - loss}


def pipeline_of_group(pipeline: Pipeline, name: str) -> Pipeline:
    """Its scores and its monitor start afresh, since the groups share those."""
    assert isinstance(pipeline.transforms, GroupTransforms)
    group, options = _group(pipeline, name), msgspec.structs.asdict(pipeline.spec)
    own_learner = (
        {} if group.layout.learner == pipeline.spec.learner else {"learner": group.layout.learner, "settings": {}}
    )
    if options["group_by"] not in map(field_of_column, own_names(group, pipeline.schema).features):
        options["ignore"] |= {options["group_by"]}
    if own_learner:  # The small learners of the later groups know a text only as a name.
        options |= {"text": frozenset(), "categorical": options["categorical"] | options["text"]}
    spec = resolve(options | own_learner | {"group_by": None, "late_labels": False})
    schema = Schema(spec)
    schema.restore(*_own_schema(group, pipeline), spec)
    own = Pipeline(spec, schema=schema)
    series, (moments, scales) = pipeline.transforms.series_of([group])[0], split_scalings(group.scalings)
    moments = moments.copy()
    moments["feature"] = [group.layout.columns.index(feature) for feature in moments["feature"]]
    arrays = {"scalings": moments, "scales": scales, "series": series}
    arrays["dated_series"] = np.frombuffer(group.dated_series, np.uint8)
    own.transforms.restore(pipeline.transforms.state() | arrays)  # The entities' histories are shared.
    own.task.adopt(pipeline.task, group)
    own.rows = int(series[COUNT])
    return own


def _group(pipeline: Pipeline, name: str) -> Group:
    if not (group := pipeline.groups and pipeline.groups.find(name)):
        raise TideturnError(f"there is no group {name!r} as of the last checkpoint")
    return group


def _own_schema(group: Group, pipeline: Pipeline) -> tuple[dict[str, Any], dict[str, Any]]:
    spec, names, keys = pipeline.spec, own_names(group, pipeline.schema), keys_by_feature(group)
    categorical = [place for place, n_values in enumerate(group.layout.n_values) if n_values]
    capacity = max([spec.max_categories, *map(len, keys.values())])
    dictionaries, classes = new_dictionaries(len(categorical), capacity), new_dictionaries(1, spec.max_classes)[0]
    for dictionary, place in zip(dictionaries, categorical, strict=True):
        for key in keys.get(group.layout.columns[place], ()):
            enter(dictionary, key)
    for label in names.classes:
        enter(classes, key_of(spec.cell_makers().cell(label)))
    categories = [(names.features[place], names.categories[place][1:]) for place in categorical]
    words = {"features": names.features, "categories": categories, "classes": names.classes}
    return pipeline.schema.state()[0] | words, {"categories": dictionaries, "classes": np.array(classes)}
