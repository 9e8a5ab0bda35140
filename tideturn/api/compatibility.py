"""What River and scikit-learn ask of a model, given without importing either."""

import sys
from typing import Any, ClassVar, Self

from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.state import state_bytes


class Compatible:
    _kind: ClassVar[str]  # The word that both have for it.
    _parameters: dict[str, Any]
    _pipeline: Pipeline

    @property
    def learner(self) -> str:
        return str(self._parameters["learner"])

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return dict(self._parameters)

    def set_params(self, **parameters: Any) -> Self:
        """Starts a new model."""
        self.__init__(**self._parameters | parameters)  # type: ignore[misc]
        return self

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Self:
        return type(self)(**self._parameters | (new_params or {}))

    def __sklearn_is_fitted__(self) -> bool:
        return self._pipeline.rows > 0

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        return utils.Tags(
            self._kind,
            utils.TargetTags(required=self._supervised),
            classifier_tags=utils.ClassifierTags() if self._kind == "classifier" else None,
            regressor_tags=utils.RegressorTags() if self._kind == "regressor" else None,
            input_tags=utils.InputTags(sparse=True, categorical=True, string=True, allow_nan=True),
        )

    @property
    def _supervised(self) -> bool:
        return self._kind != "clusterer"

    @property
    def _raw_memory_usage(self) -> int:
        return state_bytes(self._pipeline.state())

    @property
    def _last_step(self) -> Any:
        """River looks here to learn what kind of model this is, even if it was imported after the model was made."""
        stand_in = type(self._kind, (), {"centers": None})
        self._join_river(stand_in)
        return stand_in()

    def _join_river(self, member: type | None = None) -> None:
        if base := sys.modules.get("river.base"):
            getattr(base, self._kind.title()).register(member or type(self))
