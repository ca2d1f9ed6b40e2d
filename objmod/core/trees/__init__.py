"""Containers and their leaves, with modules counted as leaves."""
