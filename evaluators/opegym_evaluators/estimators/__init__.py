"""One file for each family of estimators: its formula, and records that say what it needs."""
