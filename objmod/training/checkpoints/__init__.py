"""Checkpoints: the arrays of an object, by path, in one safetensors file."""

from objmod.training.checkpoints.loading import load
from objmod.training.checkpoints.saving import save

__all__ = ["load", "save"]
