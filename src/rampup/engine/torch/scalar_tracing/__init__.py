"""Following a scalar loss or metric through torch's operations, to learn what it has divided by."""
