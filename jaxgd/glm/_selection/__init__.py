"""Choose a GLM's penalty by cross-validation."""
