"""The ways to be faster, one in each file. They are registered through entry points, as anybody's can be."""
