"""Labelled frames, in the four roots that A2D2 spreads them over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from devkit.arrays import Floats
from devkit.taxonomy import taxonomy
from tasnir_a2d2.synthetic.annotations import box_json, label_and_instances, visible_boxes
from tasnir_a2d2.synthetic.bus import frame_bus
from tasnir_a2d2.synthetic.frames import TrueFrame, bus_path, recording_start_us
from tasnir_a2d2.synthetic.lidar import Scanner, in_view, selected
from tasnir_a2d2.synthetic.motion import Motion, joined, route
from tasnir_a2d2.synthetic.output import (
    Folder,
    Output,
    json_bytes,
    npz_bytes,
    png_bytes,
    require_range,
    start,
)
from tasnir_a2d2.synthetic.render import in_threads, render
from tasnir_a2d2.synthetic.returns import return_records, returns_file
from tasnir_a2d2.synthetic.rig import LIDARS, nominal_rig
from tasnir_a2d2.synthetic.street import town
from tasnir_a2d2.synthetic.truth import Truth, save_truth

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

    def motion(self) -> Motion:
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
    output: Output, scanner: Scanner, shot: _Shot, rays: Floats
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


def _write_class_lists(output: Output) -> None:
    classes = taxonomy("a2d2-55")
    names = {f"#{bytes(c).hex()}": n for c, n in zip(classes.colors, classes.names, strict=True)}
    for root in _ROOT, f"{_ROOT}_bboxes":
        output.write(f"{root}/class_list.json", json_bytes(names))


def _write_bus(output: Output, scanner: Scanner, shots: list[_Shot]) -> None:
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
