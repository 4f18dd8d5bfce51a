"""Visible and near-infrared pairs, and other folders of images."""
