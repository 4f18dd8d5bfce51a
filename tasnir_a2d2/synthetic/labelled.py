"""Labelled frames, in the four roots that A2D2 spreads them over.

Labels, instances and 3D boxes, from the solid that each pixel shows.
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
from tasnir_a2d2.synthetic.lidar import Scanner, in_view, selected
from tasnir_a2d2.synthetic.motion import TrueMotion, frame_bus, joined, route
from tasnir_a2d2.synthetic.output import (
    DatasetWriter,
    Folder,
    json_bytes,
    npz_bytes,
    png_bytes,
    require_range,
    start,
)
from tasnir_a2d2.synthetic.render import in_threads, render
from tasnir_a2d2.synthetic.rig import LIDARS, TrueCamera, nominal_rig, pose
from tasnir_a2d2.synthetic.scene import SKY, Placed, Scene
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
from tasnir_a2d2.synthetic.worlds import town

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


_ROOT = "camera_lidar_semantic"
_OTHER_IDS = "front_left", "rear_right", "front_right", "front_center", "rear_left"


@dataclass(frozen=True)
class _Shot:
    scene: str
    camera: str
    number: int
    after_turn: float  # seconds
    left: bool = True
    lidar_ids: tuple[str, ...] = _OTHER_IDS
    has_boxes: bool = False
    has_lidar: bool = True
    label_gamma: float | None = None
    missing_signal: str = ""

    def frame(self) -> TrueFrame:
        time = recording_start_us(self.scene) + round(self.number * 1e6 / 30)
        return TrueFrame(
            self.scene, self.camera, self.number, time, self.lidar_ids, True, self.has_lidar
        )

    def motion(self) -> TrueMotion:
        now = self.frame().timestamp_us
        turn = now - round(self.after_turn * 1e6)
        return route(now - 1_000_000, now + 1_000_000, turn_us=turn, left=self.left)


# The first three are train, val and test of `authors`; the first is the test scene of `xmuda`.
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
    """Write labelled street frames with images of `scale` times 1920x1208.

    Three frames fill every split; the first two have boxes, the fourth is a fisheye and the fifth
    has no lidar. `folder` must be new, empty or synthetic; an earlier run in it is replaced.
    """
    require_range("frames", frames, 1, 5000)  # more, and two scenes would overlap in time
    require_range("lidar_density", lidar_density, 0.001, 1)
    require_range("seed", seed, 0, 2**63)
    rig, scene = nominal_rig(scale), town(seed)
    shots = sorted(islice(_shots(), frames), key=lambda shot: shot.frame().timestamp_us)
    motion = joined([shot.motion() for shot in shots])
    scanner = Scanner(scene, motion, rig, rig, seed, lidar_density)
    output = start(folder, "labelled", rig.as_json())
    rays = {name: rig.cameras[name].rays(raw=True) for name in {shot.camera for shot in shots}}
    done = in_threads(lambda shot: _write_frame(output, scanner, shot, rays[shot.camera]), shots)
    _write_class_lists(output)
    _write_bus(output, scanner, shots)
    output.write(returns_file(output.part), b"".join(records for _, records in done))
    return save_truth(output, scanner, [frame for frame, _ in done])


def _shots() -> Iterator[_Shot]:
    """The list, then the same scenes again from other places along the way."""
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
    label, instances, objects = label_and_instances(scanner.scene, solids)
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
    boxes = visible_boxes(scanner.scene, objects, pose)
    entries = {f"box_{index}": box_json(box, index, camera) for index, box in enumerate(boxes)}
    output.write(frame.path(f"{_ROOT}_bboxes", "label3D", ".json"), json_bytes(entries))
    return replace(frame, boxes=boxes), records


def _lidar(scanner: Scanner, frame: TrueFrame) -> tuple[memoryview, bytes]:
    """The file, which spans one revolution, and its true returns."""
    span = frame.timestamp_us - 50_000, frame.timestamp_us + 50_000
    returns, camera = scanner.scan(*span), scanner.written_rig.cameras[frame.camera]
    pose = scanner.motion.world_from_vehicle(frame.timestamp_us)
    kept, fields = in_view(returns, camera, pose, span, frame.lidar_ids)
    fields["lidar_id"] = fields["lidar_id"].astype(np.float64)
    fields["points"] = np.ascontiguousarray(fields["points"].T)
    return npz_bytes(fields, compress=True), return_records(scanner, selected(returns, kept))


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
