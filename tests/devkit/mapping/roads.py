"""Drives outside the town, with known poses: trees, tunnels, hills, curves and moving cars.

Every road runs along x. The bus knows nothing of the car's height, pitch and roll.
"""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from tasnir_a2d2.synthetic import CAMERAS, DRIVE_SCENE
from tasnir_a2d2.synthetic.drive import drive_frames, record_drive
from tasnir_a2d2.synthetic.lidar import Scanner
from tasnir_a2d2.synthetic.motion import STEP_US, BusErrors, TrueMotion, drive_bus
from tasnir_a2d2.synthetic.rig import ORIGIN_HEIGHT, nominal_rig
from tasnir_a2d2.synthetic.scene import GROUND, Paint, Placed, around, assemble, blob, box, rod
from tasnir_a2d2.synthetic.truth import recording_start_us

# A beam goes on into foliage and grass, by so many metres on average.
SOLID, GRASS, LEAVES = (Paint("Nature object", color) for color in (0x555555, 0x66AA44, 0x337722))
DEPTHS = {SOLID: 0.0, GRASS: 0.08, LEAVES: 0.35}
CAR = ((-2.2, -0.9, 0.25), (2.2, 0.9, 0.95)), ((-1.6, -0.75, 0.95), (0.8, 0.75, 1.5))
TRUCK = (((-5, -1.25, 0.5), (5, 1.25, 3.6)),)
MARGIN = 110  # metres of road before the start and after the end


@dataclass(frozen=True)
class Road:
    walls: bool = False
    roof: bool = False
    trunks: float = 0.0  # for how many metres from the start round trunks stand every 7 m
    trees: float = 0.0  # irregular trees and bushes for each 100 m
    curves: bool = False
    hills: bool = False
    traffic: bool = False
    stops: bool = False  # the car halts every 9 s


ROADS = {
    "walls and trunks": Road(walls=True, trunks=np.inf),
    "walls, trunks and traffic": Road(walls=True, trunks=np.inf, traffic=True),
    "forest with curves": Road(trees=60, curves=True),
    "hills": Road(trees=20, curves=True, hills=True),
    "hills and traffic": Road(trees=20, curves=True, hills=True, traffic=True),
    "few trees and traffic": Road(trees=5, traffic=True),
    "stop and go among trees": Road(trees=20, traffic=True, stops=True),
    "trunks, then bare walls": Road(walls=True, trunks=60),
}
FEATURELESS = {
    "plain": Road(),
    "tunnel": Road(walls=True, roof=True),
    "tunnel and traffic": Road(walls=True, roof=True, traffic=True),
}


def write_road(
    folder, road, *, seconds, seed=0, speed=14.0, lidar_density=0.1, speed_error=0.04, gps=False
):
    """Write a drive without images, and return the car's true motion."""
    rng = np.random.default_rng(seed)
    land = Land(road, rng.uniform(0, 2 * np.pi, 5))
    t = np.arange(-2e6, (seconds + 1.5) * 1e6, STEP_US) / 1e6
    speeds = speed * (0.4 + 0.6 * np.cos(0.7 * t) if road.stops else 1 + 0.15 * np.cos(t / 2))
    x = speeds.clip(0).cumsum() * STEP_US / 1e6
    x -= np.interp(0, t, x)
    motion, length = land.motion(t, x, sway=0.2), x[-1] + MARGIN
    solids = [*_ground(land, length, rng), *_buildings(road, length), *_trees(land, length, rng)]
    rig, scene = nominal_rig(0.25), assemble(SOLID, [Placed(solids)])
    scanner = RoadScanner(
        scene, motion, rig, rig, seed, lidar_density, range_noise=0.02, invalid_share=0.01,
        cars=tuple(_traffic(land, t, x, speed, rng)) if road.traffic else (),
        depths=np.array([DEPTHS[paint] for paint in scene.paints]),
    )  # fmt: skip
    bus = drive_bus(motion, BusErrors(0.003, speed_error, gps_noise=1.0), rng)
    bus = {name: bus[name] for name in bus if gps or not name.startswith(("latit", "longit"))}
    # Mapping reads every fourth file, so the others need not be written.
    record_drive(folder, scanner, drive_frames(CAMERAS, seconds, 4, seed), bus, {}, compress=False)
    return motion


class TiltingMotion(TrueMotion):
    def world_from_vehicle(self, t_us):
        matrix = super().world_from_vehicle(t_us)
        for angle, i, j in ("pitch", 2, 0), ("roll", 1, 2):
            turn = np.exp(-1j * self.at(angle, t_us))[..., None]
            turned = (matrix[..., i] + 1j * matrix[..., j]) * turn
            matrix[..., i], matrix[..., j] = turned.real, turned.imag
        matrix[..., 2, 3] += self.at("z", t_us)
        return matrix


@dataclass(frozen=True)
class Land:
    road: Road
    phases: np.ndarray

    def middle(self, x):
        """The y of the car's lane. The tightest curve has a radius of 120 m."""
        return self.road.curves * 30 * np.sin(x / 60 + self.phases[0])

    def height(self, x, y):
        """Slopes of up to 11% along the road, and banks beside it."""
        along = 4 * np.sin(x / 55 + self.phases[1]) + 0.6 * np.sin(x / 16 + self.phases[2])
        aside = np.clip(y - self.middle(x), -40, 40)
        bank = 0.15 * (aside - np.clip(aside, -8, 10)) * np.sin(x / 40 + self.phases[3])
        return self.road.hills * (10 + along + bank)

    def motion(self, t, x, lane=0.0, sway=0.0):
        """Of a car that is at `x` after `t` seconds. With hills, its body rocks on the springs."""
        near = x + np.array([[0], [0.01]])
        y = self.middle(near) + lane + sway * np.sin(near / 15)
        (y, dy), (z, dz) = ((v[0], (v[1] - v[0]) / 0.01) for v in (y, self.height(near, y)))
        stretch, yaw = np.sqrt(1 + dy**2 + dz**2), np.arctan(dy)
        speed, yaw_rate = stretch * np.gradient(x * 1e6, STEP_US), np.gradient(yaw, t)
        rocking = self.road.hills * np.radians(0.25)
        states = {
            "time_us": recording_start_us(DRIVE_SCENE) + np.rint(t * 1e6).astype(np.int64),
            "x": x, "y": y, "z": z, "yaw": yaw, "speed": speed,
            "pitch": rocking * np.sin(7 * t + self.phases[4]) - np.arcsin(dz / stretch),
            "roll": rocking * np.sin(5 * t) + 0.005 * speed * yaw_rate,
            "distance": speed.cumsum() * STEP_US / 1e6,
            "curvature": yaw_rate / speed.clip(1e-6),
            "acceleration": np.gradient(speed, t),
        }  # fmt: skip
        return TiltingMotion(np.asarray(np.rec.fromarrays([*states.values()], names=[*states])))


@dataclass(frozen=True)
class RoadScanner(Scanner):
    cars: tuple = ()  # each a motion and its boxes
    depths: np.ndarray = None  # by solid

    def _rays(self, mount, times, beams):
        poses = self.motion.world_from_vehicle(times[::16]) @ mount  # 16 lasers fire within 37 us
        poses = poses.repeat(16, axis=0)
        return poses[:, :3, 3].T, np.einsum("nij,jn->in", poses[:, :3, :3], beams)

    def _cast(self, origins, directions, times):
        ranges, solids = super()._cast(origins, directions, times)
        rng = np.random.default_rng([self.seed, times[0], int(abs(origins[0].sum()) * 1e6)])
        ranges += rng.exponential(self.depths[solids])
        for motion, boxes in self.cars:
            first, last = motion.world_from_vehicle(times[[0, -1]])
            if np.linalg.norm(first[:3, 3] - origins[0]) > MARGIN:
                continue
            driven = np.outer((times - times[0]) / np.ptp(times), (last - first)[:3, 3])
            start = (origins - first[:3, 3] - driven) @ first[:3, :3] + (0, 0, ORIGIN_HEIGHT)
            for corners in np.array(boxes):
                ends = (corners[:, None] - start) / (directions @ first[:3, :3])
                enter, leave = ends.min(axis=0).max(axis=1), ends.max(axis=0).min(axis=1)
                hit = (enter > 0) & (enter < np.minimum(leave, ranges))
                ranges[hit], solids[hit] = enter[hit], GROUND
        return ranges, solids


def _traffic(land, t, x, speed, rng):
    """A truck that keeps pace ahead, a car that does so behind, and oncoming cars."""
    yield land.motion(t, x + rng.uniform(14, 20)), TRUCK
    yield land.motion(t, x - rng.uniform(9, 14)), CAR
    for start in np.arange(0, x[-1] + speed * t[-1] + MARGIN, 45):
        motion = land.motion(t, start + rng.uniform(0, 25) - speed * t, lane=3.5)
        yield motion, TRUCK if rng.random() < 0.25 else CAR


def _ground(land, length, rng):
    """Triangles, with uneven grass beside the road. Without hills the ground is a plane."""
    if not land.road.hills:
        return
    x, aside = np.meshgrid(np.arange(-MARGIN, length, 4.0), np.r_[-70:-14:8, -14:18:4, 18:75:8])
    y, beside = land.middle(x) + aside, np.abs(aside - 2) > 4
    nodes = np.dstack([x, y, land.height(x, y) + beside * rng.normal(0, 0.04, x.shape)])
    for i, j, upper in product(range(len(x) - 1), range(x.shape[1] - 1), (0, 1)):
        corners = nodes[[i, i + upper, i + 1], [j, j + 1, j + 1 - upper]]
        edges = np.roll(corners, -1, axis=0) - corners
        normals = [*np.cross(edges, (0, 0, 1)), np.cross(edges[0], edges[1])]
        spans = zip(corners.min(axis=0) - 0.1, corners.max(axis=0), strict=True)
        paint = GRASS if beside[i : i + 2, j].any() else SOLID
        yield box(*spans, paint).cut(normals, corners[[0, 1, 2, 0]])


def _buildings(road, length):
    for span in pairwise(np.arange(-MARGIN, length + 20, 20)):
        if road.walls:
            yield from (box(span, around(y, 0.2), (0, 5), SOLID) for y in (-7, 10))
        if road.roof:
            yield box(span, (-7, 10), (5, 5.4), SOLID)
    if road.trunks:
        for x, y in product(np.arange(-MARGIN, min(road.trunks, length), 7), (-4.5, 7.5)):
            yield rod((x, y, 0), (x, y, 5), 0.5, SOLID, sides=48)
    # Rays must start inside the scene's grid, which this buried slab stretches over the road.
    yield box((-MARGIN, length), (-32, 32), (-2, -1), SOLID)


def _trees(land, length, rng):
    for x in rng.uniform(-MARGIN, length, round(land.road.trees * (length + MARGIN) / 100)):
        y = land.middle(x) + 2 + rng.choice([-1, 1]) * (7 + rng.exponential(8))
        foot, size = np.array([x, y, land.height(x, y) - 0.3]), rng.uniform(0.5, 1.5)
        if rng.random() < 0.25:  # a bush
            top, size = foot + np.array([0, 0, 0.8]), size / 2
        else:
            top = foot + size * np.array([*rng.normal(0, 0.3, 2), 6])
            yield rod(foot, top, size * rng.uniform(0.12, 0.3), SOLID, sides=16)
        for _ in range(12):
            middle = top + size * rng.normal(0, 1, 3)
            yield blob(middle, size * rng.uniform(0.4, 1.1, 3), LEAVES, twist=rng.uniform(0, 6))
