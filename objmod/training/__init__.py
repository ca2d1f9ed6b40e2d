"""Training, storage and scale."""
