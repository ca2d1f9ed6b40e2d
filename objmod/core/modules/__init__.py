"""`Module` itself, and what users do with modules outside transforms."""
