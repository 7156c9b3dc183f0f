"""Backbones: the models that ofax can train. `loading.load_model` opens any of them."""
