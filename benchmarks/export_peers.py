"""Careful one-off converters in OpenCV and NumPy, to time the exporters against.

They build tables once, copy images that do not change, and use no loop over pixels or points. They
do less than ours: no checks, manifest, road plane or hidden points, and no IMU, GPS or odometry in
the bag.
"""

import json
import os
import shutil
import struct
import sys
import tomllib
from contextlib import redirect_stdout
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

TAXONOMIES = Path(__file__).parents[1] / "devkit/data/taxonomies"
MERGES = "a2d2-55", "a2d2-38", "cityscapes"  # each maps the classes of the one before
AXES = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]])
LABEL_IDS = np.array([7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33, *[0] * 237], np.uint8)


def frames(source):
    """For each frame, the function that gives its file of a kind."""
    for image in sorted(source.glob("*/camera/*/*.png")):

        def path(kind, ending, image=image):
            name = image.name.replace("camera", kind).replace("png", ending)
            return image.parents[2] / kind / image.parent.name / name

        yield path


def place(out, name):
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    return out / name


@cache
def lens(source):
    camera = json.loads((source / "cams_lidars.json").read_text())["cameras"]["front_center"]
    k, d, m = (np.array(camera[key]) for key in ("CamMatrixOriginal", "Distortion", "CamMatrix"))
    return k, d, m, cv2.initUndistortRectifyMap(k, d, None, m, camera["Resolution"], cv2.CV_16SC2)


@cache
def taxonomy_file(name):
    """Read as plain TOML, since importing our package would add its start-up to the peer's time."""
    return tomllib.loads((TAXONOMIES / f"{name}.toml").read_text())


@cache
def color_table(taxonomy):
    table, ids = np.full(1 << 24, 255, np.uint8), [*taxonomy_file(taxonomy)["classes"]]
    for name, color in taxonomy_file("a2d2-55")["classes"].items():
        for source, target in pairwise(MERGES[: MERGES.index(taxonomy) + 1]):
            name = taxonomy_file(target)["from"][source].get(name, name)
        table[int(color[1:], 16)] = ids.index(name) if name in ids else 255
    return table


def class_ids(bgr, taxonomy):
    packed = cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA).view(np.uint32)[..., 0] & 0xFFFFFF
    return color_table(taxonomy).take(packed)


def read_masks(path, taxonomy):
    instances = cv2.imread(path("instance", "png"), cv2.IMREAD_UNCHANGED)
    return class_ids(cv2.imread(path("label", "png")), taxonomy), instances


def write_image_and_scan(source, path, out, number):
    image = cv2.remap(cv2.imread(path("camera", "png")), *lens(source)[3], cv2.INTER_LINEAR)
    cv2.imwrite(place(out, f"image_2/{number:06}.png"), image)
    with np.load(path("lidar", "npz")) as lidar:
        scan = np.column_stack([lidar["points"], lidar["reflectance"] / 255])
    scan.astype(np.float32).tofile(place(out, f"velodyne/{number:06}.bin"))
    return scan[:, :3]


def kitti(source, out):
    projection = np.column_stack([lens(source)[2], np.zeros(3)])
    matrices = {f"P{i}": projection for i in range(4)} | {"R0_rect": np.eye(3), "Tr": AXES}
    calibration = "".join(f"{n}: {' '.join(map(str, m.flat))}\n" for n, m in matrices.items())
    for number, path in enumerate(frames(source)):
        write_image_and_scan(source, path, out, number)
        rows = []
        for box in json.loads(path("label3D", "json").read_text()).values():
            x, y, z = AXES[:, :3] @ box["center"]
            turn = -box["rot_angle"] * box["axis"][2] - np.pi / 2
            where = *box["size"][::-1], x, y + box["size"][2] / 2, z, turn
            numbers = 0, 0, turn - np.arctan2(x, z), *box["2d_bbox"], *where
            rows.append(f"{box['class']} {' '.join(map(str, numbers))}\n")
        place(out, f"label_2/{number:06}.txt").write_text("".join(rows))
        place(out, f"calib/{number:06}.txt").write_text(calibration)


def semantic_kitti(source, out):
    k, d, _, _ = lens(source)
    for number, path in enumerate(frames(source)):
        points = write_image_and_scan(source, path, out, number) @ AXES[:, :3].T
        uv = cv2.projectPoints(points, np.zeros(3), np.zeros(3), k, d)[0][:, 0]
        u, v = uv.round().astype(int).clip(0, [1919, 1207]).T
        classes = class_ids(cv2.imread(path("label", "png"))[None, v, u], "a2d2-38")[0] + 1
        instances = cv2.imread(path("instance", "png"), cv2.IMREAD_UNCHANGED)[v, u]
        labels = instances.astype(np.uint32) << 16 | classes
        labels.tofile(place(out, f"labels/{number:06}.label"))


def traced(mask):
    found = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [contour[:, 0] for contour in found]


def cityscapes(source, out):
    for number, path in enumerate(frames(source)):
        shutil.copyfile(path("camera", "png"), place(out, f"leftImg8bit/{number}.png"))
        train_ids, instances = read_masks(path, "cityscapes")
        label_ids = cv2.LUT(train_ids, LABEL_IDS)
        ids, things = label_ids.astype(np.uint16), (instances > 0) & (label_ids >= 24)
        ids[things] = ids[things] * 1000 + (instances[things] & 1023)
        for kind, image in {"label": label_ids, "train": train_ids, "instance": ids}.items():
            cv2.imwrite(place(out, f"gtFine/{number}_{kind}.png"), image)
        present = np.flatnonzero(np.bincount(ids.ravel())).tolist()
        objects = [{"label": i, "polygon": p.tolist()} for i in present for p in traced(ids == i)]
        place(out, f"gtFine/{number}_polygons.json").write_text(json.dumps({"objects": objects}))


def coco(source, out):
    from pycocotools import mask

    annotations = []
    for number, path in enumerate(frames(source)):
        shutil.copyfile(path("camera", "png"), place(out, f"images/{number}.png"))
        for ids, background in zip(read_masks(path, "a2d2-38"), (255, 0), strict=True):
            columns = cv2.transpose(ids).T
            for value in set(np.flatnonzero(np.bincount(ids.ravel())).tolist()) - {background}:
                rle = mask.encode((columns == value).view(np.uint8))
                facts = {"area": int(mask.area(rle)), "bbox": mask.toBbox(rle).tolist()}
                facts |= {"segmentation": rle | {"counts": rle["counts"].decode()}}
                if background == 0:
                    facts["polygons"] = [p.ravel().tolist() for p in traced(ids == value)]
                annotations.append({"image_id": number, "category_id": value, **facts})
    place(out, "annotations.json").write_text(json.dumps({"annotations": annotations}))


def yolo(source, out, segment=False):
    for number, path in enumerate(frames(source)):
        shutil.copyfile(path("camera", "png"), place(out, f"images/{number}.png"))
        instances, lines = cv2.imread(path("instance", "png"), cv2.IMREAD_UNCHANGED), []
        for value in np.unique(instances[instances > 0]).tolist():
            lines.append(yolo_line((value >> 10) - 1, instances == value, segment))
        place(out, f"labels/{number}.txt").write_text("".join(lines))


def yolo_line(index, mask, segment):
    if segment:
        pixels = np.concatenate(traced(mask))
    else:
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        pixels = np.array([[x + width / 2, y + height / 2], [width, height]])
    return f"{index} {' '.join(f'{n:.6f}' for n in (pixels / mask.shape[::-1]).flat)}\n"


def yolo_signs(source, out):
    names = taxonomy_file("a2d2-55")["classes"]
    wanted = {i: "signal" in n for i, n in enumerate(names) if n.startswith("Traffic sign")}
    for number, path in enumerate(frames(source)):
        shutil.copyfile(path("camera", "png"), place(out, f"images/{number}.png"))
        ids, lines = class_ids(cv2.imread(path("label", "png")), "a2d2-55"), []
        for stored, is_signal in wanted.items():
            for contour in traced(mask) if (mask := ids == stored).any() else ():
                x, y, width, height = cv2.boundingRect(contour)
                box = np.array([x + width / 2, y + height / 2, width, height]) / (
                    ids.shape[::-1] * 2
                )
                lines.append(f"{is_signal:d} {' '.join(f'{n:.6f}' for n in box)}\n")
        place(out, f"labels/{number}.txt").write_text("".join(lines))


def xmuda(source, out):
    """xMUDA's own preprocessing, from the clone that XMUDA names, in this process."""
    if (clone := os.environ["XMUDA"]) not in sys.path:
        sys.path.append(clone)
    from xmuda.data.a2d2 import preprocess

    def in_this_process(dataset, num_workers, loader=preprocess.DataLoader):
        return loader(dataset)

    with (
        patch.object(np, "int", int, create=True),  # NumPy 1.24 removed this name
        patch.object(preprocess, "DataLoader", in_this_process),
        redirect_stdout(None),
    ):
        preprocess.preprocess("train", str(source), str(out))


def colmap(source, out):
    """A drive, with poses from speed and yaw rate, and the points of every sixth frame."""
    root, matrix = source / "camera_lidar", lens(source)[2]
    view = json.loads((source / "cams_lidars.json").read_text())["cameras"]["front_center"]["view"]
    x, y, mount = np.array(view["x-axis"]), np.array(view["y-axis"]), np.eye(4)
    mount[:3] = np.column_stack([x, y, np.cross(x, y), view["origin"]])
    bus = json.loads(next(root.glob("*/bus/*.json")).read_text())
    times, speeds = np.array(bus["vehicle_speed"]["values"]).T
    rates = np.interp(times, *np.array(bus["angular_velocity_omega_z"]["values"]).T)
    steps = np.diff(times, prepend=times[0]) / 1e6
    yaws = np.cumsum(np.radians(rates) * steps)
    track, images, clouds = np.cumsum(speeds / 3.6 * steps * np.exp(1j * yaws)), [], []
    for number, path in enumerate(frames(root)):
        if not path("camera", "json").exists():
            continue
        time = json.loads(path("camera", "json").read_text())["cam_tstamp"]
        pose, at = np.eye(4), np.interp(time, times, track)
        pose[:3, :3] = cv2.Rodrigues(np.array([0, 0, np.interp(time, times, yaws)]))[0]
        pose[:2, 3] = at.real, at.imag
        inverse = AXES @ np.linalg.inv(pose := pose @ mount)
        angle = np.linalg.norm(axis := cv2.Rodrigues(inverse[:, :3])[0][:, 0])
        numbers = np.cos(angle / 2), *axis / angle * np.sin(angle / 2), *inverse[:, 3]
        images.append(f"{number + 1} {' '.join(map(str, numbers))} 1 {number}.png\n\n")
        shutil.copyfile(path("camera", "png"), place(out, f"images/{number}.png"))
        if number % 6 == 0:
            with np.load(path("lidar", "npz")) as lidar:
                rows, columns = (lidar[f"pcloud_attr.{n}"].astype(int) for n in ("row", "col"))
                xyz = lidar["pcloud_points"] @ pose[:3, :3].T + pose[:3, 3]
            clouds.append(np.hstack([xyz, cv2.imread(path("camera", "png"))[rows, columns, ::-1]]))
    cloud = np.concatenate(clouds)
    keys = np.floor(cloud[:, :3] / 0.1).astype(np.int64) @ [1 << 40, 1 << 20, 1]
    cloud = cloud[np.unique(keys, return_index=True)[1]]
    points = np.zeros(len(cloud), "<u8, 3<f8, 3u1, <f8, <u8")
    points["f0"], points["f1"], points["f2"] = range(len(cloud)), cloud[:, :3], cloud[:, 3:]
    place(out, "points3D.bin").write_bytes(struct.pack("<Q", len(points)) + points.tobytes())
    place(out, "images.txt").write_text("".join(images))
    intrinsics = " ".join(map(str, matrix.flat[[0, 4, 2, 5]]))
    place(out, "cameras.txt").write_text(f"1 PINHOLE 1920 1208 {intrinsics}\n")


def mcap(source: Path, out: Path):
    """A drive. Its messages are built and stored by the same two libraries as ours."""
    from tasnir_a2d2.export.mcap import write_file

    write_file(place(out, "drive.mcap"), drive_messages(source / "camera_lidar"))


def drive_messages(root):
    from tasnir_a2d2.export.ros_messages import header, make

    bus = json.loads(next(root.glob("*/bus/*.json")).read_text())
    signals = sorted((t, name, v) for name in bus for t, v in bus[name]["values"])[::-1]
    fields = [make("sensor_msgs/PointField", n, 4 * i, 7, 1) for i, n in enumerate("xyzi")]
    seen, fresh = np.empty(0, np.int64), []
    for number, path in enumerate(frames(root)):
        if not path("camera", "json").exists():
            continue
        time = json.loads(path("camera", "json").read_text())["cam_tstamp"]
        while signals and signals[-1][0] <= time:
            at, name, value = signals.pop()
            if at > time - 50_000:
                yield at, f"/bus/{name}", make("std_msgs/Float64", value)
        head, image = header(time, "camera"), np.fromfile(path("camera", "png"), np.uint8)
        yield time, "/image", make("sensor_msgs/CompressedImage", head, "png", image)
        with np.load(path("lidar", "npz")) as lidar:
            ids = lidar["pcloud_attr.timestamp"] * 5 + lidar["pcloud_attr.lidar_id"]
            new = ~np.isin(ids, seen) & (lidar["pcloud_attr.valid"] > 0)
            points = np.column_stack([lidar["pcloud_points"], lidar["pcloud_attr.reflectance"]])
        seen, fresh = ids, [*fresh, points[new].astype(np.float32)]
        if number % 3 == 2:
            cloud, fresh = np.concatenate(fresh), []
            layout = 1, len(cloud), fields, False, 16, cloud.nbytes, cloud.view(np.uint8).ravel()
            yield time, "/points", make("sensor_msgs/PointCloud2", head, *layout, True)
