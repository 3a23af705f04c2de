"""The default Q-function for several steps with features, and its marginal ratios."""
