"""The metrics of each task. They take arrays, and need no torch."""
