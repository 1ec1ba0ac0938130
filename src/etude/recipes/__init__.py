"""Ready-made agents, scorers and data, built on Etude's public API as a user's code would be."""
