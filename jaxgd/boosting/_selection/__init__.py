"""Choosing the number of steps and the learners, and judging that choice."""
