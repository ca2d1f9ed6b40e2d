"""Where a module's fields are read and written, inside and outside transforms."""
