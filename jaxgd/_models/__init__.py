"""What GLMs and boosted models share."""
