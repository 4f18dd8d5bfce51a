"""Synthetic labelled frames, written in the four folders that A2D2 spreads them over.

The label, the instance mask and the 3D boxes all come from the solid that each pixel shows.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import cv2
import numpy as np

from devkit.arrays import Array, Floats, UInt8s, UInt16s
from devkit.core.taxonomy import taxonomy
from tasnir_a2d2.synthetic.lidar import Scanner, file_fields, take_returns
from tasnir_a2d2.synthetic.motion import TrueMotion, concatenate_motions, frame_bus, route
from tasnir_a2d2.synthetic.output import (
    DatasetWriter,
    Folder,
    json_bytes,
    npz_bytes,
    png_bytes,
    require_range,
)
from tasnir_a2d2.synthetic.raycast import in_threads, render
from tasnir_a2d2.synthetic.rig import LIDARS, TrueCamera, nominal_rig, pose
from tasnir_a2d2.synthetic.scene import SKY, Placed, Scene
from tasnir_a2d2.synthetic.town import town
from tasnir_a2d2.synthetic.truth import (
    TrueBox,
    TrueFrame,
    Truth,
    bus_path,
    recording_start_us,
    return_records,
    returns_file,
    save_truth,
)

_ROOT = "camera_lidar_semantic"
_SHUFFLED_LIDARS = "front_left", "rear_right", "front_right", "front_center", "rear_left"
_INSTANCE_CLASSES = {"Car": 1, "VanSUV": 1, "Pedestrian": 2, "Truck": 3, "Cyclist": 6}
_FOOTPRINT = (-1, 1), (1, 1), (1, -1), (-1, -1)
_CORNERS = np.array([(x, y, z) for z in (-1, 1) for x, y in _FOOTPRINT]) / 2


@dataclass(frozen=True)
class _Shot:
    """A labelled frame to render: its place on the route, and what is irregular in its files."""

    scene: str
    camera: str
    number: int
    after_turn: float  # the seconds since the middle of the corner
    left: bool = True
    lidar_ids: tuple[str, ...] = _SHUFFLED_LIDARS
    has_boxes: bool = False
    has_lidar: bool = True
    label_gamma: float | None = None
    missing_signal: str = ""

    def frame(self) -> TrueFrame:
        time = recording_start_us(self.scene) + round(self.number * 1e6 / 30)
        key = self.scene, self.camera, self.number
        return TrueFrame(*key, time, self.lidar_ids, has_lidar=self.has_lidar)

    def motion(self) -> TrueMotion:
        now = self.frame().timestamp_us
        turn = now - round(self.after_turn * 1e6)
        return route(now - 1_000_000, now + 1_000_000, turn_us=turn, left=self.left)


# The first three are in train, val and test of the split `authors`. The first is also in the test
# scene of the split `xmuda`.
_SHOTS = (
    _Shot("20180807_145028", "front_center", 91, -4.75, has_boxes=True),
    _Shot("20181108_141609", "front_center", 1204, 1.7, False, has_boxes=True, label_gamma=0.45455),
    _Shot(
        "20181016_125231",
        "front_center",
        730,
        2.4,
        lidar_ids=LIDARS,
        missing_signal="brake_pressure",
    ),
    _Shot("20181107_133258", "front_left", 400, -2.9, lidar_ids=LIDARS[::-1]),
    _Shot("20181016_095036", "front_center", 57, -8.0, has_lidar=False),
    _Shot("20181107_133258", "front_center", 250, -2.0, lidar_ids=LIDARS[::-1], has_boxes=True),
)


def write_labelled(
    folder: Folder,
    *,
    frames: int = 6,
    scale: float = 1.0,
    seed: int = 0,
    lidar_density: float = 1.0,
) -> Truth:
    """Write street frames with images, labels, instances, lidar, boxes and bus signals.

    Args:
        folder: A new, empty or synthetic folder. Labelled frames from an earlier call are replaced.
        frames: The number of frames. Three put one in each split. The first two have boxes, the
            fourth is from a fisheye camera, and the fifth has no lidar.
        scale: The size of the images, as a fraction of 1920x1208.
        seed: The seed of the town and the noise.
        lidar_density: The fraction of A2D2's number of lidar points.

    Returns:
        The ground truth of the frames.

    Raises:
        RequestError: An argument is out of range, or the folder holds other data or synthetic
            data of another scale.
        DataError: The folder cannot be written.
    """
    require_range("frames", frames, 1, 5000)  # with more, two scenes would overlap in time
    require_range("lidar_density", lidar_density, 0.001, 1)
    require_range("seed", seed, 0, 2**63)
    rig, scene = nominal_rig(scale), town(seed)
    shots = sorted(islice(_shots(), frames), key=lambda shot: shot.frame().timestamp_us)
    motion = concatenate_motions([shot.motion() for shot in shots])
    scanner = Scanner(scene, motion, rig, rig, seed, lidar_density)
    output = DatasetWriter.start(folder, "labelled", rig.as_json())
    rays = {name: rig.cameras[name].rays(raw=True) for name in {shot.camera for shot in shots}}
    done = in_threads(lambda shot: _write_frame(output, scanner, shot, rays[shot.camera]), shots)
    _write_class_lists(output)
    _write_bus(output, scanner, shots)
    output.write(returns_file(output.part), b"".join(records for _, records in done))
    return save_truth(output, scanner, [frame for frame, _ in done])


def _shots() -> Iterator[_Shot]:
    """Yield `_SHOTS` endlessly, each time with later frames at other places along the route."""
    for lap in count():
        for shot in _SHOTS:
            after_turn = (shot.after_turn + 9 + 3.71 * lap) % 15 - 9
            yield replace(shot, number=shot.number + 307 * lap, after_turn=after_turn)


def _write_frame(
    output: DatasetWriter, scanner: Scanner, shot: _Shot, rays: Floats
) -> tuple[TrueFrame, bytes]:
    frame, camera = shot.frame(), scanner.true_rig.cameras[shot.camera]
    pose = scanner.motion.world_from_vehicle(frame.timestamp_us) @ camera.vehicle_from_camera
    image, solids = render(scanner.scene, pose, rays, antialias=True)
    label, instances, objects = _label_and_instances(scanner.scene, solids)
    files: dict[tuple[str, str], bytes | memoryview] = {
        ("camera", ".png"): png_bytes(image),
        ("camera", ".json"): json_bytes(frame.as_json()),
        ("label", ".png"): png_bytes(label, gamma=shot.label_gamma),
    }
    records = b""
    if shot.has_lidar:
        files["lidar", ".npz"], records = _lidar(scanner, frame)
    for root in [_ROOT, f"{_ROOT}_bboxes"] if shot.has_boxes else [_ROOT]:
        for (kind, suffix), content in files.items():
            output.write(frame.path(root, kind, suffix), content)
    output.write(frame.path(f"{_ROOT}_instance", "instance", ".png"), png_bytes(instances))
    if not shot.has_boxes:
        return frame, records
    boxes = _visible_boxes(scanner.scene, objects, pose)
    entries = {f"box_{index}": _box_json(box, index, camera) for index, box in enumerate(boxes)}
    output.write(frame.path(f"{_ROOT}_bboxes", "label3D", ".json"), json_bytes(entries))
    return replace(frame, boxes=boxes), records


def _lidar(scanner: Scanner, frame: TrueFrame) -> tuple[memoryview, bytes]:
    """Simulate a frame's lidar file, which covers one revolution, and its true returns' records."""
    span = frame.timestamp_us - 50_000, frame.timestamp_us + 50_000
    returns, camera = scanner.scan(*span), scanner.written_rig.cameras[frame.camera]
    pose = scanner.motion.world_from_vehicle(frame.timestamp_us)
    kept, fields = file_fields(returns, camera, pose, span, frame.lidar_ids)
    fields["lidar_id"] = fields["lidar_id"].astype(np.float64)
    fields["points"] = np.ascontiguousarray(fields["points"].T)
    return npz_bytes(fields, compress=True), return_records(scanner, take_returns(returns, kept))


def _write_class_lists(output: DatasetWriter) -> None:
    classes = taxonomy("a2d2-55")
    names = {f"#{bytes(c).hex()}": n for c, n in zip(classes.colors, classes.names, strict=True)}
    for root in _ROOT, f"{_ROOT}_bboxes":
        output.write(f"{root}/class_list.json", json_bytes(names))


def _write_bus(output: DatasetWriter, scanner: Scanner, shots: list[_Shot]) -> None:
    scenes: dict[str, list[object]] = {}
    rng = np.random.default_rng(scanner.seed)
    for shot in shots:
        frame = shot.frame()
        now = frame.timestamp_us
        signals = frame_bus(scanner.motion.within(now - 400_000, now + 400_000), rng)
        signals.pop(shot.missing_signal, None)
        entry = {"frame_name": frame.name("camera", ".json"), "timestamp": now, "flexray": signals}
        scenes.setdefault(shot.scene, []).append(entry)
    for scene, entries in scenes.items():
        output.write(bus_path(f"{_ROOT}_bus", scene), json_bytes(entries))


def _label_and_instances(scene: Scene, solids: Array) -> tuple[UInt8s, UInt16s, dict[int, int]]:
    """Compute the (H, W, 3) colour label, the (H, W) instance mask and each visible item's id."""
    classes = taxonomy("a2d2-55")
    item_of_solid = np.append(scene.item_of_solid, 0)  # the sky counts as the ground
    pixels = np.bincount(solids[solids != SKY], minlength=len(scene.paints))
    seen = np.bincount(scene.item_of_solid, pixels)
    objects = [int(t) for t in np.argsort(-seen) if seen[t] and scene.items[t].category]
    values, counts = np.zeros(len(scene.items), np.uint16), Counter[int]()
    for item in objects:
        kind = _INSTANCE_CLASSES[scene.items[item].category]
        counts[kind] += 1
        values[item] = kind << 10 | counts[kind]
    instances = values[item_of_solid][solids]
    offsets = _sub_color_offsets(instances)[values[item_of_solid]]
    colors = classes.palette[scene.class_ids(classes.names) + offsets]
    return colors.take(solids, axis=0), instances, {t: int(values[t]) for t in objects}


def _sub_color_offsets(instances: UInt16s) -> UInt8s:
    """Choose each instance's sub-colour (0 for Car 1, 1 for Car 2), so touching ones differ."""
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


def _visible_boxes(
    scene: Scene, instances: dict[int, int], world_from_camera: Floats
) -> tuple[TrueBox, ...]:
    """Compute the objects' boxes. As in A2D2, most are upright in the camera's frame."""
    camera_from_world: Array = np.linalg.inv(world_from_camera)
    boxes = [
        _box(scene.items[item], camera_from_world, instance, upright=index % 4 != 3)
        for index, (item, instance) in enumerate(instances.items())
    ]
    return tuple(box for box in boxes if box.corners[:, 0].min() > 1 and box.center[0] < 65)


def _box(item: Placed, camera_from_world: Floats, instance: int, *, upright: bool) -> TrueBox:
    placement = camera_from_world @ pose((item.x, item.y, 0), (0, 0, np.degrees(item.yaw)))
    rotation = placement[:3, :3]
    if upright:
        yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
        rotation = pose((0, 0, 0), (0, 0, np.degrees(yaw)))[:3, :3]
    low, high = np.max([solid.planes[:6, 3] for solid in item.model], axis=0).reshape(2, 3)
    hull = ((high - low) / 2 + _CORNERS * (high + low)) @ placement[:3, :3].T + placement[:3, 3]
    center, size = hull.mean(axis=0), np.ptp(hull @ rotation, axis=0).round(2) + 0.01
    corners = center + (_CORNERS * size) @ rotation.T
    return TrueBox(item.category, center, size, rotation, corners, instance)


def _box_json(box: TrueBox, index: int, camera: TrueCamera) -> dict[str, Any]:
    """Describe a box as an entry of A2D2's `label3D` JSON file."""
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
