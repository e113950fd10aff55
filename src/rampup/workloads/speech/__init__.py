"""Speech recognition, and voices."""
