"""The test that shows a point to be a minimum."""
