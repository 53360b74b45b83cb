"""What boosted models and GLMs share: reading a response, predicting, and their files."""
