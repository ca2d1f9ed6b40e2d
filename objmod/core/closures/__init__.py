"""What functions and static values refer to, and when two of them are the same."""
