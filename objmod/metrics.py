"""Streaming metrics. They are modules, so they can be updated inside any transform."""

from objmod.core.base.pickling import publish
from objmod.training.metrics import Accuracy, Collection, Mean

__all__ = ["Accuracy", "Collection", "Mean"]

publish(__name__)
