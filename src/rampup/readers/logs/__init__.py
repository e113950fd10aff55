"""From raw interaction logs, however they were saved, to prepared Parquet."""
