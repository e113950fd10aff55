"""From users' files to clean tables."""
