"""SemanticKITTI's point labels. It keeps 0 for unlabelled, so each class id is one higher."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from devkit.errors import reading
from devkit.geometry.cloud import PointCloud
from devkit.geometry.visibility import project_visible
from devkit.sample import Sample
from devkit.taxonomy import Taxonomy
from devkit.view import View
from tasnir_a2d2.export.masks import best_instances


def encoded(sample: Sample, cloud: PointCloud, keep_hidden: bool) -> bytes:
    """The class in the low half of a uint32, and A2D2's instance value in the high."""
    halves = np.zeros((len(cloud), 2), "<u2")
    classes = sample.point_labels(keep_hidden=keep_hidden)
    halves[:, 0] = classes + np.uint8(1)  # ignore wraps round to 0
    stored = replace(sample, view=View())
    if (instances := best_instances(stored)) is not None:
        projection = project_visible(stored.camera, cloud, sample.source.rig, keep_hidden)
        halves[projection.visible, 1] = instances[projection.pixels()]
    return halves.tobytes()


def config(taxonomy: Taxonomy, files: Iterable[Path], splits: Mapping[str, list[int]]) -> str:
    """The YAML that loaders read. Its colours are BGR."""
    ids = range(len(taxonomy) + 1)
    counts = np.zeros(256)
    for path in files:
        with reading(path):
            counts += np.bincount(np.fromfile(path, np.uint8)[::4], minlength=256)
    tables: dict[str, Iterable[object]] = {
        "labels": ["unlabeled", *taxonomy.names],
        "color_map": [(0, 0, 0), *(color[::-1] for color in taxonomy.colors)],
        "learning_map": ids,
        "learning_map_inv": ids,
        "learning_ignore": [class_id == 0 for class_id in ids],
    }
    sections = {name: dict(enumerate(map(json.dumps, values))) for name, values in tables.items()}
    # YAML would take 1e-05 for text.
    sections["content"] = {i: f"{counts[i] / max(counts.sum(), 1):.12f}" for i in ids}
    texts = [_section(name, entries.items()) for name, entries in sections.items()]
    split = _section("split", ((json.dumps(name), numbers) for name, numbers in splits.items()))
    return "".join([f"name: {json.dumps(taxonomy.name)}\n", *texts, split])


def _section(name: str, entries: Iterable[tuple[object, object]]) -> str:
    return f"{name}:\n" + "".join(f"  {key}: {value}\n" for key, value in entries)
