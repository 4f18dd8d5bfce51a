"""What is in the labels and boxes. `run.stats` is the entry."""
