"""Questions that a log can answer about itself, whatever the target."""
