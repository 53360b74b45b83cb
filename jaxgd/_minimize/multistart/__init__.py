"""`jaxgd.multistart`: a search from many starts."""
