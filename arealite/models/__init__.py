"""What the server and the trainer both know of a model."""
