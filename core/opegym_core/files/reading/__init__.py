"""From a file or data frame to a `Log`: sources, then columns, then episodes."""
