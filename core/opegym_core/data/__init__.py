"""Logs, and the spaces that their observations and actions come from."""
