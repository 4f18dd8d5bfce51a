"""Transforms, cameras, point clouds and boxes, each of which knows its frame."""
