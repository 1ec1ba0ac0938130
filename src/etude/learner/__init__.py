"""Gradients and weight updates."""
