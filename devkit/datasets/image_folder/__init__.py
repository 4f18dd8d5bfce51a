"""The reader for folders of images, with optional NIR images and labels.

`source` decodes the frames that `opening` finds. Opening gets a `layout` from a `dataset.toml` or
from `discovery`, and `pairing` sorts the files into frames by it. `classes`, `labels` and
`polygons` read the labels. `bands` and `orientation` decide how the stored pixels are read.
`unregistered` gives `calibrate nir` the images of both cameras, and writes its `dataset.toml`.
"""
