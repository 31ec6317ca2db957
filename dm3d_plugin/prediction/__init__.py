"""Using a trained model on users' files."""

from .inputs import model_input
from .predictor import Predictor, embed, predict
from .results import Classification, Prediction, Segmentation

__all__ = ["Classification", "Prediction", "Predictor", "Segmentation", "embed", "model_input", "predict"]
