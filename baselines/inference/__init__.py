"""Running a trained network, fast."""
