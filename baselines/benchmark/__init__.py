"""Fit the stages on validation frames, choose among them, and score them on test frames."""
