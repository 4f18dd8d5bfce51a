"""Segmentation baselines, built on the sample API alone."""
