"""What people decide by: differences, rankings, groups, guardrails, risk and the size of a log."""
