"""The operators and functions of equations. Each is a layer that takes its tensors as arguments."""
