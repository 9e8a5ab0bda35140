"""Online learning on Apache Kafka."""

from typing import TYPE_CHECKING, Any

from tideturn.errors import BadRecordError, ConfigError, DataError, StateError, TideturnError

if TYPE_CHECKING:
    from tideturn.api import Classifier, Clusterer, Regressor, backtest, load

__all__ = [
    "BadRecordError",
    "Classifier",
    "Clusterer",
    "ConfigError",
    "DataError",
    "Regressor",
    "StateError",
    "TideturnError",
    "backtest",
    "load",
]


def __getattr__(name: str) -> Any:
    # Numba takes most of a second to import, which `tideturn --help` should not pay.
    if name in __all__:
        from tideturn import api

        return getattr(api, name)
    raise AttributeError(f"module 'tideturn' has no attribute {name!r}")
