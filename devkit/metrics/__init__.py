"""Scores of predictions, one module for each task. They need only NumPy."""
