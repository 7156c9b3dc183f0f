"""Asking a model. Registered models import `Predictor` from here."""

from ofax.predict.predictor import Predictor, Question

__all__ = ["Predictor", "Question"]
