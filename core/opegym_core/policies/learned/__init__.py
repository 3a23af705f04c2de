"""Policies that were learned from a log, and that act by label wherever they are taken."""
