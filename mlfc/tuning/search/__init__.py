"""Decides which task to work on, and which of its candidates to try."""
