"""Optimizers, moving averages and metrics."""
