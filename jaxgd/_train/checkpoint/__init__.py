"""Saving a run, resuming it and restoring its model."""
