"""What is a policy worth, if the log is what it seems: weights, models, and both."""
