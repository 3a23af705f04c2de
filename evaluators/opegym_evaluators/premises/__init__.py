"""One file for each question about a log. Each answers with a `Finding`, which is a `Check`."""
