"""Reading a table that is larger than memory, in parts of whole episodes."""
