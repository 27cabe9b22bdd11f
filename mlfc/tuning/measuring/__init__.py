"""Builds candidates, and times them."""
