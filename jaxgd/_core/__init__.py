"""What every other layer shares: results, trees, checks, precision and compilation."""
