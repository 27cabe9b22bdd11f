"""Ensembles of decision trees: `forest.py` describes one, and `walks.py` scores rows with it."""
