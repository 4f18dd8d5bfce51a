"""`ta.info`, which summarises what a dataset holds."""

from typing import Any

import numpy as np

from devkit.arrays import UInt8s
from devkit.core.catalog import MODALITIES, modality_bits
from devkit.core.dataset import Dataset, as_dataset
from devkit.errors import if_present


def info(dataset: Dataset) -> dict[str, Any]:
    """Count the frames of a dataset by scene, camera, modality and split, without reading them.

    Args:
        dataset: The frames to summarise.

    Returns:
        A dictionary of plain JSON values with these keys.

            - `sources`, `scenes`, `drives`, `cameras`: Lists of names.
            - `frames`: The number of frames.
            - `modalities`, `splits`: The number of frames by name.
            - `groups`: The `frames` and `modalities` of each `scene` and `camera`, or of each
              `split` of an image folder.
            - `taxonomy`: Its `name` and `classes`, or None.
            - `calibration`: Whether there is a calibration.
            - `notes`: Sentences that say how the files were read, and which were not.

    Raises:
        RequestError: The argument is not a dataset or a sample.
        DataError: The calibration or the class list is damaged.
    """
    dataset = as_dataset(dataset)
    bits = dataset.modality_bits
    groups = [
        {name: value for name, value in vars(group).items() if value} | _counts(bits[places])
        for group, places in dataset.groups().items()
    ]
    in_splits = {name: int(mask.sum()) for name, mask in dataset.available_splits().items()}
    taxonomy = if_present(lambda: dataset.taxonomy)
    return {
        "sources": list(dataset.roots),
        **_counts(bits),
        "scenes": list(dataset.scenes),
        "drives": list(dataset.drives),
        "cameras": list(dataset.cameras),
        "splits": {name: count for name, count in in_splits.items() if count},
        "taxonomy": taxonomy and {"name": taxonomy.name, "classes": list(taxonomy.names)},
        "calibration": if_present(lambda: dataset.rig) is not None,
        "groups": groups,
        "notes": [*dataset.notes, *map(str, dataset.unread)],
    }


def count_table(summary: dict[str, Any]) -> list[list[str]]:
    """Arrange the result of `info` as text cells: a header, a row for each group, and totals."""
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
