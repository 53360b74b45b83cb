"""The public calls: each checks its input, then hands it to the engine."""
