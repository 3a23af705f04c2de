"""From a score to an interval that holds the truth."""
