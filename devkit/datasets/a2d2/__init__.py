"""A2D2 as its publisher lays it out."""
