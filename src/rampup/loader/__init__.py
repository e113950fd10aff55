"""Rows to batches. Nothing here imports a framework until a source or `to=` calls for it."""
