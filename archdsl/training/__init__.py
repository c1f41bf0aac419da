"""Train a net on any task that its labels imply, score it, and use it. This needs the `train` extra."""
