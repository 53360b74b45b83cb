"""The loops behind `minimize`."""
