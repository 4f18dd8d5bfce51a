"""Changes files with OpenCV, NumPy and json alone."""

import json

import cv2
import numpy as np

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY

KEY = IMAGE_KEY  # the synthetic frames have one of this name too


def repaint(path, change):
    cv2.imwrite(path, change(cv2.imread(path, cv2.IMREAD_UNCHANGED)))


def shifted(image, right, down=0):
    matrix = np.float32([[1, 0, right], [0, 1, down]])
    return cv2.warpAffine(image, matrix, image.shape[1::-1])


def undistorted(image, folder, camera="front_center", times=1, interpolation=cv2.INTER_LINEAR):
    entry = json.loads((folder / "cams_lidars.json").read_text())["cameras"][camera]
    k, d, m = (np.array(entry[name]) for name in ("CamMatrixOriginal", "Distortion", "CamMatrix"))
    lens = cv2.fisheye if entry["Lens"] == "Fisheye" else cv2
    maps = lens.initUndistortRectifyMap(k, d, np.eye(3), m, image.shape[1::-1], cv2.CV_32FC1)
    for _ in range(times):
        image = cv2.remap(image, *maps, interpolation)
    return image


def only_error(folder, key=KEY):
    (error,) = ta.check(ta.open(folder).select(key=key)).errors
    assert error.key == key
    return error
