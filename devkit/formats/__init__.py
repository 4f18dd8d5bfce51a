"""File formats: images, NPZ, PLY and text."""
