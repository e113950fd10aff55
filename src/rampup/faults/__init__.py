"""Noticing a rank that hangs, lags or dies, naming the cause, and stopping on a signal."""
