"""The kinds of run besides training, one file for each."""
