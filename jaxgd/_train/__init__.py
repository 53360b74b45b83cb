"""`train`: minibatch descent."""
