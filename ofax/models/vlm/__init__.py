"""Any transformers image-text-to-text model that has a chat template."""
