"""Instances derived from a label: on drawn shapes, the synthetic town and real labels."""

import numpy as np
import pytest
from scipy import ndimage

import tasnir_a2d2 as ta
from benchmarks import instances as benchmark
from benchmarks.instances import CLASSES, PanopticQuality
from devkit.datasets.a2d2.instances import INSTANCE_CLASSES, Pieces, Roles, derive_instances

CAR = 1 << 10


def drawn(*boxes):
    """A full-size label of road, with boxes (class, left, top, width, height) painted in turn."""
    label = np.full((1208, 1920), CLASSES.index("RD normal street"), np.uint8)
    for name, left, top, width, height in boxes:
        label[top : top + height, left : left + width] = CLASSES.index(name)
    return label


def areas(label):
    """Derived pixels by instance value."""
    instances = derive_instances(label, CLASSES)
    values, counts = np.unique(instances[instances > 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def quality(scenes, derive=lambda label: derive_instances(label, CLASSES)):
    score = PanopticQuality()
    for label, truth in scenes:
        score.add(truth, derive(label))
    return score


@pytest.fixture(scope="module")
def silhouettes(real):
    return benchmark.real_silhouettes(real)


@pytest.mark.parametrize("between", ["Poles", "Traffic sign 1", "Nature object", "Road blocks"])
def test_an_occluder_leaves_one_object(between):
    car = "Car 1", 100, 600, 100, 40
    assert areas(drawn(car, (between, 160, 500, 10, 200))) == {CAR + 1: 3600}
    assert areas(drawn(car, (between, 0, 620, 300, 10))) == {CAR + 1: 3000}


@pytest.mark.parametrize("between", ["RD normal street", "Sidewalk", "Sky", "Buildings"])
def test_background_separates_objects(between):
    label = drawn(("Car 1", 100, 600, 100, 40), (between, 160, 500, 10, 200))
    assert areas(label) == {CAR + 1: 2400, CAR + 2: 1200}


def test_sub_colours_are_never_joined():
    cars = ("Car 1", 100, 600, 40, 40), ("Car 2", 150, 600, 60, 40), ("Car 3", 210, 600, 10, 40)
    label = drawn(*cars, ("Poles", 140, 500, 10, 200))
    assert areas(label) == {CAR + 1: 2400, CAR + 2: 1600, CAR + 3: 400}


@pytest.mark.parametrize(
    ("step", "expected"),
    [(2, {CAR + 1: 4000}), (11, {CAR: 1600, CAR + 1: 2400}), (20, {CAR + 1: 2400, CAR + 2: 1600})],
)
def test_a_step_in_the_outline_gives_one_object_a_crowd_or_two(step, expected):
    cars = ("Car 1", 100, 600, 60, 40), ("Car 1", 170, 600 + step, 40, 40)
    assert areas(drawn(*cars, ("Poles", 160, 500, 10, 200))) == expected


def test_cars_in_a_row_stay_apart_but_the_sides_of_a_nearer_car_are_undecided():
    far, near = ("Car 1", 100, 600, 40, 40), ("Car 1", 140, 600, 60, 60)
    row = drawn(far, ("Car 2", 120, 600, 50, 50), near)
    assert areas(row) == {CAR + 1: 3600, CAR + 2: 1000, CAR + 3: 800}
    crossing = drawn(("Car 1", 100, 600, 100, 40), ("Car 2", 120, 595, 50, 60))
    assert areas(crossing) == {CAR: 800, CAR + 1: 3000, CAR + 2: 1200}


def test_the_smallest_object_has_100_pixels_at_full_size():
    label = drawn(("Car 1", 100, 600, 10, 10), ("Car 1", 300, 600, 9, 11))
    assert areas(label) == {CAR: 99, CAR + 1: 100}
    assert areas(label[::2, ::2]) == {CAR + 1: 30, CAR + 2: 25}


def test_objects_past_the_last_index_are_a_crowd():
    cars = [("Car 1", 20 * (n % 90), 20 * (n // 90), 10 + (n >= 7), 10) for n in range(1030)]
    assert areas(drawn(*cars)) == {CAR: 700} | {CAR + index: 110 for index in range(1, 1024)}


def test_the_two_edges_of_the_image_do_not_touch():
    label = drawn(("Car 1", 0, 0, 20, 1208), ("Car 1", 1910, 0, 10, 1208))
    assert areas(label) == {CAR + 1: 20 * 1208, CAR + 2: 10 * 1208}


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (50, 1), (302, 480)])
def test_every_pixel_of_noise_keeps_its_class(shape):
    ids = [*range(len(CLASSES)), ta.IGNORE]
    label = np.random.default_rng(0).choice(ids, shape).astype(np.uint8)
    classes = np.zeros(256, np.uint16)
    classes[: len(CLASSES)] = [INSTANCE_CLASSES.get(n.rstrip(" 1234"), 0) for n in CLASSES.names]
    np.testing.assert_array_equal(
        derive_instances(label, CLASSES) >> 10, classes[label], strict=True
    )


def test_a_label_without_objects_has_none_and_one_without_sub_colours_is_refused():
    assert areas(drawn()) == {}
    with pytest.raises(ta.MissingError, match="sub-colours"):
        derive_instances(drawn(), ta.taxonomy("a2d2-38"))


def test_pieces_are_the_connected_regions_that_scipy_finds():
    label = np.random.default_rng(0).choice(np.uint8([0, 1, 2]), (90, 120), p=[0.42, 0.3, 0.28])
    nothing = np.zeros(256, bool)
    pieces = Pieces(label, Roles(np.uint8(np.arange(256) < 2), nothing, nothing))
    ours, count = pieces.painted(np.arange(pieces.count)), 0
    for label_id in 0, 1:
        regions, found = ndimage.label(label == label_id, np.ones((3, 3)))
        count += found
        for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
            (piece,) = np.unique(ours[regions == number])
            assert (pieces.top[piece], pieces.bottom[piece]) == (rows.start, rows.stop)
            assert (pieces.left[piece], pieces.right[piece]) == (columns.start, columns.stop)
            assert pieces.area[piece] == np.sum(regions == number)
    assert pieces.count == count


def test_the_measure_counts_matches_misses_and_crowds():
    truth = np.uint16([[CAR + 1] * 8 + [CAR + 2] * 2])
    score = PanopticQuality()
    score.add(truth, np.uint16([[CAR + 1] * 6 + [CAR + 2] * 2 + [CAR] * 2]))
    # One match with an IoU of 0.75, one false object and one true object in the crowd.
    assert (score.pooled(strict=False), score.pooled(strict=True)) == (50, 37.5)
    assert score.crowd_share() == 0.2


def test_panoptic_quality_in_the_synthetic_town(labelled):
    scenes = [(sample.label(), sample.instances()) for sample in labelled.relabeled(CLASSES)]
    score = quality(scenes)
    assert score.pooled(strict=False) > 95 and score.class_mean(strict=True) > 90
    assert score.crowd_share() < 0.005


@pytest.mark.parametrize("case", ["pole", "trunk", "two poles", "rail", "fence"])
def test_real_outlines_behind_an_occluder_are_joined(silhouettes, case):
    scenes = list(benchmark.painted_scenes(silhouettes, case, range(200, 201)))
    assert quality(scenes, benchmark.connected_regions).pooled(strict=True) < 70
    assert quality(scenes).pooled(strict=True) > 90


@pytest.mark.parametrize("case", benchmark.NEIGHBOURS)
def test_two_real_outlines_of_one_sub_colour_stay_apart(silhouettes, case):
    scenes = benchmark.painted_scenes(silhouettes, case, range(200, 202))
    assert quality(scenes).pooled(strict=True) > 90


def test_real_labels_have_no_crumbs_and_little_crowd(real):
    labels = [sample.label() for sample in real.select(has="label").relabeled(CLASSES)]
    assert len(labels) == 4
    for found in map(areas, labels):
        objects = [area for value, area in found.items() if value & 1023]
        assert min(objects) >= 100 and sum(objects) > 0.98 * sum(found.values())


def test_each_real_truck_behind_the_guard_rail_is_one_object(real):
    sample = real.relabeled(CLASSES)["20181108_141609/front_center/11097"]
    is_truck, instances = sample.label() == CLASSES.index("Truck 1"), sample.instances(derived=True)
    columns = np.s_[400:570], np.s_[670:760], np.s_[780:830]
    (near,), (middle,), (far,) = (np.unique(instances[:, c][is_truck[:, c]]) for c in columns)
    assert len({near, middle, far}) == 3 and all(value & 1023 for value in (near, middle, far))
