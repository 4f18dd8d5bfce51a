"""The checks of `a2d2 check`. `commands/check.py` runs them on a dataset."""
