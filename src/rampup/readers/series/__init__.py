"""Time series, from long and wide tables."""
