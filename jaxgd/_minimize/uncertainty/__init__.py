"""`jaxgd.uncertainty`: errors and profile intervals for any likelihood."""
