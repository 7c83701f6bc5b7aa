"""Language models and embedding models, by their names."""

from lahar.text._model import TextModel, load

__all__ = ["TextModel", "load"]
