import json

import numpy as np

import tasnir_a2d2 as ta
from devkit.core.dataset import as_dataset
from tasnir_a2d2.export.objects import ObjectChoice


def test_sub_colours_divide_touching_signs_and_a_speck_is_a_crowd():
    colors, label = ta.taxonomy("a2d2-55"), np.full((30, 40), ta.IGNORE, np.uint8)
    label[2:8, 2:8] = label[20:26, 30:40] = label[28, 0] = colors.index("Traffic sign 1")
    label[8:12, 2:8] = colors.index("Traffic sign 2")
    sample = ta.Sample.from_arrays(label, label=label, taxonomy=colors).relabeled("a2d2-38")
    choice = ObjectChoice.parse("traffic sign", as_dataset(sample))
    found = [(one.box, one.is_crowd) for one in choice.objects_in(sample)]
    signs = [(2, 2, 8, 8), (30, 20, 40, 26), (2, 8, 8, 12)]
    assert found == [((0, 28, 1, 29), True), *((box, False) for box in signs)]


def test_a_class_with_instances_is_divided_by_them(labelled):
    sample = labelled[0]
    named = ObjectChoice.parse("Poles,Car", labelled).objects_in(sample)
    instances = sample.instances()
    cars = [instances == value for value in np.unique(instances) if value >> 10 == 1]
    assert len(cars) > 1
    assert np.array_equal([one.mask(sample.size) for one in named if one.class_index == 1], cars)


def test_the_settings_give_the_same_objects_under_any_taxonomy(labelled):
    merged = labelled.relabeled("a2d2-18")
    choice = ObjectChoice.parse("traffic info", merged)
    rebuilt = ObjectChoice.from_settings(json.loads(json.dumps(choice.settings())))
    assert rebuilt == choice
    covered = sum(one.mask(merged[0].size) for one in rebuilt.objects_in(labelled[0]))
    assert covered.any()
    assert np.array_equal(covered, merged[0].label() == merged.taxonomy.index("traffic info"))
