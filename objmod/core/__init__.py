"""Modules, their graphs and their state."""
