"""Transforms, cameras, point clouds and boxes, each of which names its coordinate frame."""
