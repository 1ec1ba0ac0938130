"""Advantages and losses: pure functions of rewards and log-probabilities."""
