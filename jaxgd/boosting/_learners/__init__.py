"""One file for each base learner: a kind of `Term`, and the function that asks for it."""
