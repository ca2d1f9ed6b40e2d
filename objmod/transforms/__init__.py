"""The public transforms, each a short policy over `objmod.lifting`."""
