"""Wrappers that make any environment hard to evaluate in."""
