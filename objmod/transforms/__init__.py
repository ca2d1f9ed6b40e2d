"""The lifting mechanism (`lift`, `staging`), and one policy over it for each transform."""
