"""The shared vocabulary: logs, spaces, policies, tabular models and errors."""
