"""The engine of `train`: one pure step, loops over blocks of batches, and their host side."""
