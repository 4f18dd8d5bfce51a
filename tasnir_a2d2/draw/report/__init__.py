"""The reports of `evaluate` and `benchmark`. Each is one HTML page with no script or network."""
