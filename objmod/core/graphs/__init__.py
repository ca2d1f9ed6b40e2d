"""A tree with all the modules that it reaches: paths, filters, ties and pytrees."""
