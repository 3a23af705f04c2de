"""Names that the fits for shards still import. They go with those files."""

Basis = Sums = None
