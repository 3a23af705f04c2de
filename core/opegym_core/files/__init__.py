"""Users' formats in, Parquet out, and folders of shards."""
