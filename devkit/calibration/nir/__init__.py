"""The registration of a NIR camera to a visible one, found from their images.

`keypoints` gives a first homography for any zoom and rotation. `patches` measures the offsets that
remain, and `fitting` fits a homography to them. `registration` runs these steps over several pairs
of images, and decides whether the result can be trusted.
"""
