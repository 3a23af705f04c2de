"""The method "auto": the table of its candidates, and the choice among their results."""
