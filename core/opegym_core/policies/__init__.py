"""Policies, and the forms in which users give them."""
