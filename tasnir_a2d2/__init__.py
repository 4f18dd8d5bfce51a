"""A devkit for the A2D2 and TAS-NIR driving data sets."""
