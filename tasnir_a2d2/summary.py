"""What a dataset holds."""

from typing import Any

import numpy as np

from devkit import splits
from devkit.arrays import UInt8s
from devkit.catalog import MODALITIES, modality_bits
from devkit.dataset import Dataset, as_dataset
from devkit.errors import if_present


def info(dataset: Dataset) -> dict[str, Any]:
    """Scenes, cameras, modalities and splits with their counts, as plain JSON values."""
    dataset = as_dataset(dataset)
    source, catalog = dataset.source, dataset.source.catalog
    numbers, bits = catalog.group_numbers(dataset.rows), catalog.modalities[dataset.rows]
    groups = [
        {name: value for name, value in vars(catalog.groups[number]).items() if value}
        | _counts(bits[numbers == number])
        for number in np.flatnonzero(np.bincount(numbers))
    ]
    in_splits = {
        name: int(mask[dataset.rows].sum()) for name, mask in splits.available(source).items()
    }
    taxonomy = if_present(lambda: dataset.taxonomy)
    return {
        "sources": list(source.roots),
        **_counts(bits),
        "scenes": list(dataset.scenes),
        "drives": list(dataset.drives),
        "cameras": list(dataset.cameras),
        "splits": {name: count for name, count in in_splits.items() if count},
        "taxonomy": taxonomy and {"name": taxonomy.name, "classes": list(taxonomy.names)},
        "calibration": if_present(lambda: dataset.rig) is not None,
        "groups": groups,
        "notes": [*source.notes, *map(str, source.unread)],
    }


def count_table(summary: dict[str, Any]) -> list[list[str]]:
    """The counts of `info` as text: a header, a row for each group, and the totals."""
    names = ["scene", "camera"] if summary["scenes"] else ["split"]
    total: dict[str, Any] = summary | {"scene": "all", "camera": "", "split": "all"}
    rows = [[*names, "frames", *summary["modalities"]]]
    for group in (*summary["groups"], total):
        counts = [group["frames"], *map(group["modalities"].get, summary["modalities"])]
        rows.append([*map(group.get, names), *(f"{n:,}" if n else "-" for n in counts)])
    return rows


def _counts(bits: UInt8s) -> dict[str, Any]:
    counts = {name: int(np.count_nonzero(bits & modality_bits([name]))) for name in MODALITIES}
    return {"frames": len(bits), "modalities": {name: n for name, n in counts.items() if n}}
