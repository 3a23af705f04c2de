"""A hidden-state model fitted by maximum likelihood, in which the action is one more emission."""
