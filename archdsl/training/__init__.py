"""Train a net to classify images, and score it. This needs the `train` extra."""
