"""The loader's work on a torch device: the same order, the same rows and the same draws as on the host."""
