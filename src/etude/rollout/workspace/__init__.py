"""A fresh folder for each attempt, and the sandbox for the commands that run in it."""
