"""A River classifier or regressor in the place of a learner. docs/own-learners.md says which promises then hold."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import msgspec
import numpy as np

from tideturn.errors import ConfigError, StateError, TideturnError
from tideturn.learners.base import UNLABELLED, Arrays, Floats, Names, Settings, Shape, SupervisedLearner


class RiverLearner(SupervisedLearner):
    create: ClassVar[Callable[..., Any]]
    classifying: ClassVar[bool]
    reads_text = True

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        with self._blaming(ConfigError):
            self._model = type(self).create(**{key: _typed(v) for key, v in msgspec.to_builtins(settings).items()})
        if not all(hasattr(self._model, verb) for verb in ("learn_one", "predict_one")):
            raise ConfigError(f"{type(self).__name__} gives a {type(self._model).__name__}, which is no River model")

    def reshape(self, shape: Shape) -> None:
        self.shape = shape

    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None:
        features, categories, classes = self.names()
        with self._blaming(TideturnError):
            for row, texts, truth, output in zip(rows.tolist(), self.texts, truths.tolist(), outputs, strict=True):
                cells = zip(features, categories, row, strict=True)
                x = {name: words[int(value)] if words else value for name, words, value in cells if value == value}
                x |= {name: text for name, text in texts.items() if name in x}
                output[:] = self._chances(x, classes) if self.classifying else self._number(x)
                if truth != UNLABELLED if self.classifying else truth == truth:
                    self._model.learn_one(x, classes[truth] if self.classifying else truth)

    def describe(self, names: Names) -> dict[str, Any]:
        return {"river_model": " ".join(repr(self._model).split())}

    def state(self) -> Arrays:
        with self._blaming(TideturnError):
            return {"pickle": np.frombuffer(pickle.dumps(self._model), np.uint8)}

    def restore(self, arrays: Arrays) -> None:
        with self._blaming(StateError):
            self._model = pickle.loads(arrays["pickle"].tobytes())

    def _chances(self, x: dict[str, Any], classes: Any) -> Floats:
        try:
            said = self._model.predict_proba_one(x)
        except (AttributeError, NotImplementedError):
            said = {self._model.predict_one(x): 1.0}
        chances = np.array([said.get(label, 0.0) for label in classes], float)
        return chances / chances.sum() if chances.sum() > 0 else np.full(len(classes), 1 / len(classes))

    def _number(self, x: dict[str, Any]) -> float:
        said = self._model.predict_one(x) if x else None  # The first row is answered before its fields are known.
        return float(said) if said is not None and np.isfinite(said) else np.nan

    @contextmanager
    def _blaming(self, kind: type[TideturnError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise kind(f"the learner {type(self).__name__} raised {type(error).__name__}: {error}") from error


def river_learner(name: str, create: Callable[..., Any], task: str) -> type[RiverLearner]:
    """`create` is a River class, or a function that returns a model. Its parameters are the settings."""
    parameters = inspect.signature(create).parameters.values()
    fields = [(p.name, Any, msgspec.UNSET) for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    settings_type = msgspec.defstruct("RiverSettings", fields, bases=(Settings,), frozen=True)
    members = {"create": staticmethod(create), "classifying": task == "classification", "settings_type": settings_type}
    return type(name, (RiverLearner,), members)


def _typed(value: Any) -> Any:
    """On a command line, every setting is text."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value
