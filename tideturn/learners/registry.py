"""Every learner by task and name. An entry here is all that config, commands and Python need."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from tideturn.errors import ConfigError, quoted, unknown_name
from tideturn.learners.base import Learner

Struct = TypeVar("Struct", bound=msgspec.Struct)

# Named as text, so that a run imports and compiles only the learner that it uses.
LEARNERS = {
    "classification": {
        "auto": "blend.classifier:AutoClassifier",
        "boost": "boosting.learners:BoostClassifier",
        "vfdt": "trees.vfdt:VFDT",
        "cvfdt": "trees.cvfdt:CVFDT",
        "sea": "ensembles.sea:SEA",
        "wce": "ensembles.wce:WCE",
        "repro": "recurring.repro:RePro",
        "rules": "rules.classifier:RuleClassifier",
        "forest": "ensembles.forest:Forest",
        "knn": "neighbours.classifier:KNNClassifier",
        "linear": "linear.classifier:LinearClassifier",
    },
    "regression": {
        "auto": "blend.regressor:AutoRegressor",
        "boost": "boosting.learners:BoostRegressor",
        "linear": "linear.regressor:LinearRegressor",
        "knn": "neighbours.regressor:KNNRegressor",
        "compact": "compact.regressor:CompactRegressor",
    },
    "clustering": {
        "clustream": "clustering.clustream:CluStream",
        "hpstream": "clustering.hpstream:HPStream",
        "denstream": "clustering.denstream:DenStream",
        "dstream": "clustering.dstream:DStream",
        "birch": "clustering.birch:Birch",
        "stream": "clustering.stream:StreamKMedian",
        "kmeans": "clustering.kmeans:KMeans",
        "som": "clustering.som:SelfOrganisingMap",
    },
}
DEFAULT_LEARNERS = {"classification": "auto", "regression": "auto", "clustering": "clustream"}
_BASES = {
    "classification": "base:ClassLearner",
    "regression": "base:RegressionLearner",
    "clustering": "clustering.base:ClusterLearner",
}

# Importing runs code, so a stored model alone must never be enough to bring it about.
_vouched_for: set[str] = set()


def vouch_for(name: Any) -> None:
    """The user has named this learner, in a config, an option or an argument."""
    if isinstance(name, str) and ":" in name:
        _vouched_for.add(name)


def resolve_name(task: str, name: str) -> str:
    """The registered name that `name` stands for; or itself, if it is `module:attribute`."""
    if task not in LEARNERS:
        raise unknown_name("task", task, LEARNERS)
    if name in LEARNERS[task] or ":" in name:
        return name
    if name == "auto":
        return DEFAULT_LEARNERS[task]
    raise unknown_name(f"{task} learner", name, LEARNERS[task])


def learner_type(task: str, name: str) -> type[Learner]:
    registered = resolve_name(task, name)
    return _own_type(task, name) if ":" in name else _built_in(LEARNERS[task][registered])


def _built_in(place: str) -> type[Learner]:
    found: type[Learner] = pkgutil.resolve_name(f"tideturn.learners.{place}")
    return found


@functools.cache
def _own_type(task: str, name: str) -> type[Learner]:
    if name not in _vouched_for:
        raise ConfigError(
            f"the stored model runs the code of {quoted(name)}. If you trust it, name that as the learner."
        )
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot import the learner {quoted(name)}: {error}. Is it on PYTHONPATH?") from None
    base, is_ours = _built_in(_BASES[task]), isinstance(found, type) and issubclass(found, Learner)
    if is_ours and issubclass(found, base):
        return found  # type: ignore[no-any-return]
    if is_ours or task == "clustering" or not callable(found):
        raise ConfigError(f"{quoted(name)} is no {base.__name__}" + " or River model" * (task != "clustering"))
    from tideturn.learners.river_models import river_learner

    return river_learner(name, found, task)


def create_learner(task: str, name: str, settings: Mapping[str, Any]) -> Learner:
    kind = learner_type(task, name)
    return kind(validated(settings, kind.settings_type, f"{name} setting"))


def group_learner_type(task: str, name: str) -> Any:
    """What stands for a supervised learner as one group's own."""
    kind = learner_type(task, name)
    return getattr(kind, "for_groups", None) or kind


def create_group_learner(task: str, name: str, settings: Mapping[str, Any]) -> Any:
    kind = group_learner_type(task, name)
    return kind(validated(settings, kind.settings_type, f"{name} setting"))


def validated(values: Mapping[str, Any], kind: type[Struct], what: str) -> Struct:
    """`values` as a `kind`. Text may stand for a number, as it must on a command line."""
    for key in values:
        if key not in kind.__struct_fields__:
            raise unknown_name(what, key, kind.__struct_fields__)
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"wrong {what}: {str(error).replace('$.', '')}") from None
