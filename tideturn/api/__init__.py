"""The pipeline as Python objects, with River's verbs for dicts and scikit-learn's for arrays."""

from tideturn.api.backtests import backtest
from tideturn.api.estimators import Classifier, Clusterer, Regressor, load

__all__ = ["Classifier", "Clusterer", "Regressor", "backtest", "load"]
