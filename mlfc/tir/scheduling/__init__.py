"""Schedules, and the rewritings of stages behind their primitives."""
