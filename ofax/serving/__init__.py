"""A model behind HTTP: our own server and page, and the MLflow model."""
