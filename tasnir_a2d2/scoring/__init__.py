"""Scoring of predictions: one module for each task, and the readers of what other tools write."""
