"""Names that the fits for shards still import. They go with those files."""

Backups = iterate = values_on = None
