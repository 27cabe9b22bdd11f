"""Turns a schedule into a function of loops."""
