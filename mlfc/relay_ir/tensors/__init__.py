"""Builds a graph from operations on symbolic tensors."""
