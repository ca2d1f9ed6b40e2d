"""Layers. Channels come last, and inputs may have any number of leading batch axes."""

from objmod.nn.containers import MLP, Sequential
from objmod.nn.dropout import Dropout
from objmod.nn.linear import LazyLinear, Linear
from objmod.transforms.lazy import Lazy

__all__ = ["MLP", "Dropout", "Lazy", "LazyLinear", "Linear", "Sequential"]
