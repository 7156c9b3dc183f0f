"""OFA, the model that the paper fine-tunes. docs/model.md gives its equations."""
