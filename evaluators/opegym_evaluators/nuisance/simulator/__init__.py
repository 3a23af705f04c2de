"""A simulator learned from the log: an ensemble of networks, and what it says of a target."""
