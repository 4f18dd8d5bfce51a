import csv

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("a2d2-38", 38, {"Car 3": 0, "Rain dirt": 37}),
        ("a2d2-18", 18, {"Car 3": 4, "Animals": 14, "Parking area": 17, "Blurred area": 255}),
        ("xmuda-10", 10, {"Ego car": 0, "Small vehicles 2": 2, "Curbstone": 6, "Sky": 255}),
        ("curvecloudnet-12", 12, {"Grid structure": 5, "Sidebars": 11, "Small vehicles 1": 255}),
        ("cityscapes", 19, {"Car 1": 13, "Pedestrian 2": 11, "Sky": 10, "Ego car": 255}),
    ],
)
def test_built_in_taxonomies_have_their_published_ids(name, count, expected):
    colors, taxonomy = ta.taxonomy("a2d2-55"), ta.taxonomy(name)
    table = taxonomy.lookup_from(colors)
    assert len(taxonomy) == count
    assert {label: table[colors.index(label)] for label in expected} == expected
    assert table[255] == 255


def test_gooses_categories_are_those_of_its_class_list(real_data):
    fine, coarse = ta.open(real_data / "goose")[0], ta.taxonomy("goose-11")
    rows = csv.DictReader((real_data / "goose-classes.csv").read_text().splitlines())
    categories = [row["category"] for row in rows]
    expected = np.uint8([255 if name == "void" else coarse.index(name) for name in categories])
    assert len(coarse) == 11
    np.testing.assert_array_equal(coarse.lookup_from(fine.taxonomy)[:64], expected)
    np.testing.assert_array_equal(fine.relabeled(coarse).label(), expected[fine.label()])


def test_a_users_own_taxonomy_from_python_and_from_a_file(incomplete, tmp_path):
    mapping = {"car": "vehicle", "truck": "vehicle", "sky": "ignore", "*": "rest"}
    own = ta.Taxonomy("own", ("rest", "vehicle"), mapping={"cityscapes": mapping})
    path = tmp_path / "own.toml"
    lines = ['classes = ["rest", "vehicle"]', "[from.cityscapes]"]
    lines += [f'"{source}" = "{target}"' for source, target in mapping.items()]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    cityscapes = incomplete.relabeled("cityscapes")[IMAGE_KEY].label()
    expected = np.where(np.isin(cityscapes, [10, 255]), 255, np.isin(cityscapes, [13, 14]))
    for taxonomy in own, path:
        np.testing.assert_array_equal(incomplete.relabeled(taxonomy)[IMAGE_KEY].label(), expected)


def test_relabelling_starts_from_the_stored_classes(incomplete):
    again = incomplete.relabeled("xmuda-10").relabeled("a2d2-38")
    np.testing.assert_array_equal(again[IMAGE_KEY].label(), incomplete[IMAGE_KEY].label())


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [({"Car": "a"}, "Bicycle"), ({"Kar": "a", "*": "a"}, "Kar"), ({"*": "b"}, "'b'")],
)
def test_no_class_is_dropped_or_misspelt_silently(incomplete, mapping, cause):
    with pytest.raises(ta.RequestError, match=cause):
        incomplete.relabeled(ta.Taxonomy("own", ("a",), mapping={"a2d2-38": mapping}))


@pytest.mark.parametrize("source", ["a2d2-38", "a2d2-55"])
def test_the_wildcard_does_not_swallow_a_class_of_nearly_the_same_name(incomplete, source):
    with pytest.raises(ta.RequestError, match="classes: Car"):
        incomplete.relabeled(ta.Taxonomy("own", ("other", "car"), mapping={source: {"*": "other"}}))
