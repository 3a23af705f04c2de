"""How far a target follows the log's noise, which is how much a fit on this log flatters it."""
