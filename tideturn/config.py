"""The TOML config file, and the environment variables that override it."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tideturn.errors import ConfigError, unknown_name
from tideturn.learners.registry import validated
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.tasks.registry import task_type
from tideturn.security import Broker, Security
from tideturn.stages.messages import Routing, check_routing
from tideturn.topics import Role, Topics
from tideturn.topology import Stage, Topology

_ENVIRONMENT_PREFIX = "TIDETURN_"
_TOPIC_NAME = r"[A-Za-z0-9._-]{1,249}"
_REGISTRY_ADDRESS = r"https?://([^/?#@\[\]\s]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^?#@\s]*)?"
_PIPELINE_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"


class _File(msgspec.Struct):
    broker: str = "127.0.0.1:9092"
    security: dict[str, Any] = {}
    # Brokers refuse a session timeout under 6 s unless told otherwise.
    session_timeout: Annotated[float, Meta(ge=6, le=60)] = 10.0
    pipelines: dict[str, dict[str, Any]] = {}


class WorkerSettings(msgspec.Struct, frozen=True):
    """The pipeline keys that concern neither the model nor routing."""

    input: str
    format: Literal["json", "avro"] = "json"
    schema_registry: str | None = None
    start_from: str | None = None
    checkpoint_interval: Annotated[float, Meta(gt=0, le=86_400)] = 10.0
    history_interval: Annotated[float, Meta(gt=0)] = 1800.0

    def __repr__(self) -> str:
        return f"WorkerSettings({self.input!r})"  # The registry's address may hold a password.


@dataclass(frozen=True)
class PipelineConfig:
    """One stage of a pipeline. The config file gives the model stage, which knows the others."""

    name: str
    broker: Broker
    session_timeout: float
    running: WorkerSettings
    routing: Routing
    options: dict[str, Any]  # The `Spec` keys that were given. The rest come from stored state or defaults.
    spec: Spec  # As a new model would have it.
    role: Role = "model"

    @cached_property
    def topology(self) -> Topology:
        routing, has_groups = self.routing, bool(self.spec.group_by)
        return Topology(self.name, self.running.input, routing.labels, self._routed_by, routing.joins, has_groups)

    @property
    def routing_field(self) -> str | None:
        """The field whose value decides which model sees a row."""
        return self.spec.entities[0] if self._routed_by == "entity" else self.spec.group_by

    @property
    def _routed_by(self) -> str | None:
        """All the rows of an entity must reach one model, unless `scope = "partition"` says that they do already."""
        spec, scope = self.spec, self.routing.scope
        keys = {*filter(None, [spec.group_by]), *(spec.entities if scope is None else ())}
        if scope == "global" or len(keys) > 1:
            return "global"
        if keys:
            return "group" if spec.group_by else "entity"
        # A registry may answer differently in a replay, so its records are decoded once, by a router.
        return "partition" if self.running.format != "json" else None

    @cached_property
    def stage(self) -> Stage:
        return self.topology.stages[self.role]

    @property
    def topics(self) -> Topics:
        return self.stage.topics

    @property
    def title(self) -> str:
        return self.name if self.role == "model" else f"{self.name}.{self.role}"

    def outputs(self) -> dict[str, dict[str, str]]:
        return self.topics.outputs(task_type(self.spec).has_listings)

    def topic_names(self) -> list[str]:
        """Every topic that any stage of the pipeline reads or writes."""
        own = [(stage.topics.input, *stage.topics.state(stage.has_store)) for stage in self.topology.stages.values()]
        return list(dict.fromkeys(chain(self.outputs(), *own, [self.topics.lessons] * self.routing.joins)))

    def stages(self) -> list["PipelineConfig"]:
        """The model stage is the last."""
        return [replace(self, role=role) for role in self.topology.stages]


def load_config(path: Path) -> dict[str, PipelineConfig]:
    with _naming(path):
        file, broker = _read(path)
        if not file.pipelines:
            raise ConfigError("there is no [pipelines.NAME] table")
        pipelines = {name: _pipeline(name, keys, file, broker) for name, keys in file.pipelines.items()}
        for config in pipelines.values():
            for stage in config.stages()[:-1]:
                if stage.title in pipelines:
                    raise ConfigError(f"the name {stage.title!r} clashes with a stage of the pipeline {config.name!r}")
        return pipelines


def load_broker(path: Path | None, address: str | None) -> Broker:
    """For a command that needs no pipeline. With no file, the environment alone is read."""
    with _naming(path or "the environment"):
        broker = _read(path)[1]
    return replace(broker, address=address) if address else broker


def _read(path: Path | None) -> tuple[_File, Broker]:
    document = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    _apply_environment(document, os.environ)
    file = validated(document, _File, "key")
    security = validated(file.security, Security, "[security] key")
    security.check()
    return file, Broker(file.broker, security)


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, ConfigError) as error:
        raise ConfigError(f"{place}: {error}") from None


def load_pipeline_config(path: Path, name: str | None) -> PipelineConfig:
    """One pipeline of a file. The name may be left out if there is only one."""
    pipelines = load_config(path)
    if name is None and len(pipelines) == 1:
        return next(iter(pipelines.values()))
    if name not in pipelines:
        raise unknown_name("pipeline", name or "", pipelines)
    return pipelines[name]


def _pipeline(name: str, keys: dict[str, Any], file: _File, broker: Broker) -> PipelineConfig:
    with _naming(f"[pipelines.{name}]"):
        if not re.fullmatch(_PIPELINE_NAME, name):
            raise ConfigError("the name goes into topic names, so use only letters, digits, '.', '_' and '-'")
        fields = [kind.__struct_fields__ for kind in (WorkerSettings, Routing, Spec)]
        known = [key for names in fields for key in names if key != "late_labels"]
        for key in keys:
            if key not in known:
                raise unknown_name("key", key, known)
        running_keys, routing_keys, options = ({k: v for k, v in keys.items() if k in names} for names in fields)
        running, routing = validated(running_keys, WorkerSettings, "key"), validated(routing_keys, Routing, "key")
        options |= {"late_labels": routing.joins, "group_by": options.get("group_by")}
        # Settings belong to a learner. If the config names none, stored state may, so they wait for that.
        spec = resolve(options if "learner" in options else options | {"settings": {}})
        config = PipelineConfig(name, broker, file.session_timeout, running, routing, options, spec)
        _check(config, routing_keys.keys())
    return config


def _check(config: PipelineConfig, routing_keys: Set[str]) -> None:
    spec, running, routing = config.spec, config.running, config.routing
    for topic in filter(None, [running.input or " ", routing.labels]):
        if not re.fullmatch(_TOPIC_NAME, topic):
            raise ConfigError(f"{topic!r} is not a valid topic name")
        if topic in config.topics.outputs(with_clusters=True) or topic.startswith(f"{config.topics.group}."):
            raise ConfigError(f"{topic!r} is one of the pipeline's own topics")
    if spec.target is None and task_type(spec).needs_target:
        raise ConfigError("`target` is missing: it names the field that holds the label")
    if routing.labels == running.input:
        raise ConfigError("for late labels on the input topic itself, leave `labels` out and set `label_wait`")
    check_routing(routing, routing_keys)
    if spec.group_by and routing.scope == "global":
        raise ConfigError('`group_by` cannot go with scope = "global"')
    if (running.format == "avro") != bool(running.schema_registry):
        raise ConfigError('format = "avro" and `schema_registry` go together')
    if running.schema_registry and not re.fullmatch(_REGISTRY_ADDRESS, running.schema_registry):
        # The address is not shown, since it may hold a password.
        raise ConfigError("`schema_registry` must be http(s)://[user:password@]host, with the password percent-encoded")


def _apply_environment(document: dict[str, Any], environment: Mapping[str, str]) -> None:
    """TIDETURN_PIPELINES__PRICES__TARGET sets pipelines.prices.target."""
    for variable, text in environment.items():
        *tables, key = parts = variable.removeprefix(_ENVIRONMENT_PREFIX).lower().split("__")
        # Others may use the prefix too: Kubernetes does, for a service of this name.
        if not variable.startswith(_ENVIRONMENT_PREFIX) or parts[0] not in _File.__struct_fields__:
            continue
        table = document
        for part in tables:
            spellings = {re.sub(r"\W", "_", name.lower()): name for name in table}
            table = table.setdefault(spellings.get(part, part), {})
            if not isinstance(table, dict):
                raise ConfigError(f"{variable}: {part!r} is not a table")
        table[key] = text if parts[0] == "security" else typed_value(variable, text)


def typed_value(name: str, text: str) -> Any:
    """An array or table written in TOML. Any other text is converted later, to the type that its key has."""
    try:
        return tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{")) else text
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{name} is not a TOML array or table: {error}") from None
