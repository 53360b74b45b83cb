"""Batch methods, each an `init` and a pure `step`."""
