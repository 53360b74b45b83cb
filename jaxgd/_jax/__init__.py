"""All that reads or rewrites a jaxpr, or leans on JAX's insides."""
