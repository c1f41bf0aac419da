"""Put existing weights into a model, and save them as their publisher would."""

from archdsl.runtime.weights.errors import WeightsError
from archdsl.runtime.weights.fitting import WeightsReport
from archdsl.runtime.weights.loading import build_with, load_weights
from archdsl.runtime.weights.saving import save_weights
from archdsl.runtime.weights.sources import Weights

__all__ = [
    "Weights",
    "WeightsError",
    "WeightsReport",
    "build_with",
    "load_weights",
    "save_weights",
]
