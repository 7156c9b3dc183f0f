"""MLflow's store, and its registry of models."""
