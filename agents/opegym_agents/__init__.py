"""Agents that write logs: `collect` and the Stable-Baselines3 adapter."""
