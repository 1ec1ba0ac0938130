"""The training loop, evaluation and the pre-flight check."""
