"""From a log to a better policy, with an honest figure for what it gains."""
