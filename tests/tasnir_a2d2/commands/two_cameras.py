"""Images of two cameras whose lenses and registration are known. OpenCV alone makes them."""

import cv2
import numpy as np

SIZE, NIR_SIZE = (400, 300), (320, 280)
VIS_FROM_NIR = np.array([[1.1, 0.08, 10], [-0.07, 1.1, 5], [1e-4, 0, 1]])
LENSES = {
    "image": (SIZE, [[350, 0, 204], [0, 352, 147], [0, 0, 1]], [-0.2, 0.05, 0.002, -0.001, 0]),
    "nir": (NIR_SIZE, [[300, 0, 158], [0, 300, 143], [0, 0, 1]], [0.3, 0.1, 0, 0]),
}


def scene(seed):
    rng, image = np.random.default_rng(seed), np.full(SIZE[::-1], 128, np.uint8)
    for u, v, a, b, angle, grey in rng.integers(
        [0, 0, 3, 3, 0, 0], [*SIZE, 16, 16, 180, 256], (900, 6)
    ).tolist():
        cv2.ellipse(image, (u, v), (a, b), angle, 0, 360, grey, -1, cv2.LINE_AA)
    return cv2.GaussianBlur(image, (0, 0), 0.8)


def lens_table(role):
    size, matrix, distortion = LENSES[role]
    model = 'model = "fisheye"\n' * (role == "nir")
    return (
        f"[{role}_lens]\nsize = {list(size)}\nmatrix = {matrix}\ndistortion = {distortion}\n{model}"
    )


def _photograph(ideal, role, ideal_from_camera, has_lens):
    size, matrix, distortion = LENSES[role]
    pixels = np.dstack(np.meshgrid(*map(np.arange, size))).reshape(-1, 1, 2).astype(float)
    if has_lens:
        model, matrix = cv2.fisheye if role == "nir" else cv2, np.array(matrix, float)
        pixels = model.undistortPoints(pixels, matrix, np.array(distortion, float), P=matrix)
    table = cv2.perspectiveTransform(pixels, ideal_from_camera).reshape(*size[::-1], 2)
    return cv2.remap(
        ideal, table.astype(np.float32), None, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT
    )


def write_pairs(folder, count=2, has_lenses=False):
    """Write pairs in which NIR is the negative of the image."""
    folder.mkdir()
    for number in range(count):
        ideal = scene(number)
        image = _photograph(ideal, "image", np.eye(3), has_lenses)
        cv2.imwrite(str(folder / f"{number}_rgb.png"), np.dstack([image] * 3))
        nir = _photograph(255 - ideal, "nir", VIS_FROM_NIR, has_lenses)
        cv2.imwrite(str(folder / f"{number}_nir.png"), nir)
    return folder


def mismatch(sample):
    """Compute the mean difference in grey levels between a sample's image and its negative NIR."""
    mask = sample.nir_mask()
    assert 0.5 < mask.mean() < 1 and not (sample.is_as_stored and sample.nir()[~mask].any())
    return np.abs(255.0 - sample.nir() - sample.image()[..., 0])[mask].mean()
