"""`minimize` and `least_squares`: descent on the whole objective."""
