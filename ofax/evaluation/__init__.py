"""Scores for saved predictions. Nothing here needs the model that made them."""
