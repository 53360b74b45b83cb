"""An additive model: its response, terms, folds, predictions and file."""
