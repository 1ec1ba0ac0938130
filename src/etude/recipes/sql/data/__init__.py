"""Turns questions and databases into tasks and warm-start demonstrations."""
