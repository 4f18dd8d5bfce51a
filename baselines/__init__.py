"""Segmentation networks and their post-processing. They read data only through the sample API."""
