"""The loops that take boosting steps."""
