"""Verdicts, the choice among methods, and the comparison of policies."""
