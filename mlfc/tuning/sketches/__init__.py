"""Families of schedules, each a function of named choices."""
