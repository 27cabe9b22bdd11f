"""Runs jobs in other processes."""
