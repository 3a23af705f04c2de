"""Cross-fitted regressions of one number on the observation and action, at a cost that follows the rows."""
