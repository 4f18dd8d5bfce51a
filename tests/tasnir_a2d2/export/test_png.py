import cv2
import numpy as np
import pytest

from devkit.formats.images import encode_png


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (31, 17), (31, 17, 3)])
def test_opencv_reads_the_same_pixels(shape, dtype, sparse):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)[::-1]
    if sparse:
        pixels[pixels % 16 > 0] = 0
    content = np.frombuffer(encode_png(pixels), np.uint8)
    theirs = cv2.imdecode(content, cv2.IMREAD_UNCHANGED)
    assert theirs.dtype == dtype
    assert np.array_equal(theirs[..., ::-1] if len(shape) == 3 else theirs, pixels)


def test_real_files_are_about_as_small_as_opencv_makes_them(real_frame):
    sample = real_frame[0].undistorted()
    depth = (sample.depth() * 256).astype(np.uint16)
    for pixels in sample.image(), sample.label(), depth:
        assert len(encode_png(pixels)) < 1.25 * len(cv2.imencode(".png", pixels)[1])
