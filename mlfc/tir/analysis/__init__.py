"""Answers questions about stages: their kind of work, and the regions that they read."""
