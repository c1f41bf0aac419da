"""Put existing weights into a model."""

from archdsl.runtime.weights.fitting import WeightsReport
from archdsl.runtime.weights.loading import Weights, build_with, load_weights
from archdsl.runtime.weights.sources import WeightsError

__all__ = ["Weights", "WeightsError", "WeightsReport", "build_with", "load_weights"]
