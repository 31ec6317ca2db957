"""Using a trained model on users' files."""

from .inputs import model_input

__all__ = ["model_input"]
