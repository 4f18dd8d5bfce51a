"""Changes files with OpenCV, NumPy and json alone."""

import json

import cv2
import numpy as np

import tasnir_a2d2 as ta

KEY = "20181107_133258/front_center/250"


def file_of(folder, kind, suffix, key=KEY):
    scene, camera, number = key.split("/")
    name = f"{scene}_{kind}_{camera}_{int(number):09d}".replace(scene, scene.replace("_", ""))
    return next(folder.rglob(name.replace(camera, camera.replace("_", "")) + suffix))


def repaint(path, change):
    cv2.imwrite(path, change(cv2.imread(path, cv2.IMREAD_UNCHANGED)))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_npz(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **change(arrays))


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
