"""Compiled loops and the host code that drives them."""
