"""Labels, instances and 3D boxes, from the solid that each pixel shows."""

from collections import Counter
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s, UInt16s
from devkit.taxonomy import taxonomy
from tasnir_a2d2.synthetic.camera import TrueCamera
from tasnir_a2d2.synthetic.frames import TrueBox
from tasnir_a2d2.synthetic.rig import pose
from tasnir_a2d2.synthetic.scene import SKY, Placed, Scene

_INSTANCE_CLASSES = {"Car": 1, "VanSUV": 1, "Pedestrian": 2, "Truck": 3, "Cyclist": 6}
_FOOTPRINT = (-1, 1), (1, 1), (1, -1), (-1, -1)
_CORNERS = np.array([(x, y, z) for z in (-1, 1) for x, y in _FOOTPRINT]) / 2


def label_and_instances(scene: Scene, solids: Array) -> tuple[UInt8s, UInt16s, dict[int, int]]:
    """The (H, W, 3) colour label, the (H, W) instances, and the instance of each visible thing."""
    classes = taxonomy("a2d2-55")
    thing_of_solid = np.append(scene.thing_of_solid, 0)  # SKY is no object, like the ground
    pixels = np.bincount(solids[solids != SKY], minlength=len(scene.paints))
    seen = np.bincount(scene.thing_of_solid, pixels)
    objects = [int(t) for t in np.argsort(-seen) if seen[t] and scene.things[t].category]
    values, counts = np.zeros(len(scene.things), np.uint16), Counter[int]()
    for thing in objects:
        kind = _INSTANCE_CLASSES[scene.things[thing].category]
        counts[kind] += 1
        values[thing] = kind << 10 | counts[kind]
    instances = values[thing_of_solid][solids]
    offsets = _sub_color_offsets(instances)[values[thing_of_solid]]
    colors = classes.palette[scene.class_ids(classes.names) + offsets]
    return colors.take(solids, axis=0), instances, {t: int(values[t]) for t in objects}


def _sub_color_offsets(instances: UInt16s) -> UInt8s:
    """By instance: 0 for Car 1, 1 for Car 2 and so on, so that touching objects differ."""
    neighbours: dict[int, set[int]] = {}
    right, below = (instances[:, :-1], instances[:, 1:]), (instances[:-1], instances[1:])
    diagonals = (instances[:-1, :-1], instances[1:, 1:]), (instances[:-1, 1:], instances[1:, :-1])
    for a, b in right, below, *diagonals:
        touch = (a != b) & (a >> 10 == b >> 10)
        for pair in set(zip(a[touch].tolist(), b[touch].tolist(), strict=True)):
            neighbours.setdefault(max(pair), set()).add(min(pair))
    offsets = np.zeros(1 << 16, np.uint8)
    for instance in sorted(neighbours):
        taken = offsets[list(neighbours[instance])].tolist()
        offsets[instance] = min(range(4 if instance >> 10 == 1 else 3), key=taken.count)
    return offsets


def visible_boxes(
    scene: Scene, instances: dict[int, int], world_from_camera: Floats
) -> tuple[TrueBox, ...]:
    """Most stand upright in the camera's frame, as in A2D2. Every fourth keeps its true tilt."""
    camera_from_world: Array = np.linalg.inv(world_from_camera)
    boxes = [
        _box(scene.things[thing], camera_from_world, instance, upright=index % 4 != 3)
        for index, (thing, instance) in enumerate(instances.items())
    ]
    return tuple(box for box in boxes if box.corners[:, 0].min() > 1 and box.center[0] < 65)


def _box(thing: Placed, camera_from_world: Floats, instance: int, *, upright: bool) -> TrueBox:
    placement = camera_from_world @ pose((thing.x, thing.y, 0), (0, 0, np.degrees(thing.yaw)))
    rotation = placement[:3, :3]
    if upright:
        yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
        rotation = pose((0, 0, 0), (0, 0, np.degrees(yaw)))[:3, :3]
    low, high = np.max([solid.planes[:6, 3] for solid in thing.model], axis=0).reshape(2, 3)
    hull = ((high - low) / 2 + _CORNERS * (high + low)) @ placement[:3, :3].T + placement[:3, 3]
    center, size = hull.mean(axis=0), np.ptp(hull @ rotation, axis=0).round(2) + 0.01
    corners = center + (_CORNERS * size) @ rotation.T
    return TrueBox(thing.category, center, size, rotation, corners, instance)


def box_json(box: TrueBox, index: int, camera: TrueCamera) -> dict[str, Any]:
    turn = cv2.Rodrigues(box.rotation)[0].ravel()
    col, row, in_view = camera.undistorted_pixels(box.corners.T)
    angle = float(np.linalg.norm(turn))
    return {
        "2d_bbox": np.round([col.min(), row.min(), col.max(), row.max()], 4).tolist(),
        "3d_points": box.corners.tolist(),
        "alpha": 0.0,
        "axis": ((turn / angle).round(12) + 0.0).tolist(),
        "center": box.center.tolist(),
        "class": box.category,
        "id": index,
        "occlusion": 0.0,
        "rot_angle": angle,
        "size": box.size.tolist(),
        "truncation": float(not in_view.all()),
    }
