"""The run folder: episodes, metrics, checkpoints and export."""
