"""The mechanism that all transforms share. `lift` is its centre."""
