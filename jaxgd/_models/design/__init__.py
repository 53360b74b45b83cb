"""From arrays and data frames to the columns that models are fitted on."""
