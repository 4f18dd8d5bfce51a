import numpy as np
import pytest

from devkit.datasets.pack.format import decode_pixels, encode_pixels


@pytest.mark.parametrize("seed", range(40))
def test_any_band_of_any_image_comes_back(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.uint8, np.uint16][seed % 2]
    shape = (rng.choice([1, 63, 64, 65, 128, 201]), rng.integers(1, 40), 3)[: 2 + seed // 2 % 2]
    image = rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)
    content = memoryview(encode_pixels(image))
    top, bottom = np.sort(rng.choice(shape[0] + 1, 2, replace=False))
    np.testing.assert_array_equal(decode_pixels(content), image, strict=True)
    np.testing.assert_array_equal(decode_pixels(content, slice(top, bottom)), image[top:bottom])
