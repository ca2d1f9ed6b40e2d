"""What everything else builds on: errors, kinds, the bare node and the names in pickles."""
