"""What a run leaves behind: its folder, its logs, its result, and their copies in MLflow."""
