"""Parquet, read in place: finding it, one schema for all its files, and streaming it in lanes."""
