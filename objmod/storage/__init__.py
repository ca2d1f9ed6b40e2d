"""Checkpoints: the arrays of an object, by path, in safetensors files."""

from objmod.storage.loading import load
from objmod.storage.saving import save

__all__ = ["load", "save"]
