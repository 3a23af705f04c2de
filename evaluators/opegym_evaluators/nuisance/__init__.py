"""Models fitted to a log. Each is made once, and shared by every target and method."""
