"""Tabular models, and the recursions that value a policy in one."""
