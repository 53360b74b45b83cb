"""Where minibatches come from, and in what order."""
