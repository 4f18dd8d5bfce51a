"""Read a folder of visible and NIR pairs, save each frame's NDVI and print each class's mean.

    python examples/own_vis_nir_folder.py SRC OUT

SRC may be TAS-NIR, GOOSE or your own pairs; docs/vis-nir.md says when it needs a dataset.toml.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import tasnir_a2d2 as ta


def main(source: Path, out: Path) -> None:
    dataset = ta.open(source).select(has="nir")
    if not dataset:
        raise SystemExit(f"{source} has no NIR images. `a2d2 info` shows what was found.")
    sums, counts = np.zeros(256), np.zeros(256)
    for sample in dataset:
        ndvi = sample.ndvi()  # NaN where the NIR camera saw nothing
        path = out / f"{sample.key}_ndvi.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(((np.nan_to_num(ndvi) + 1) * 127.5).astype(np.uint8)).save(path)
        if "label" in sample.modalities:
            covered = sample.nir_mask()
            ids = sample.label()[covered]
            sums += np.bincount(ids, ndvi[covered], 256)
            counts += np.bincount(ids, minlength=256)
    print(f"Wrote the NDVI of {len(dataset)} frames to {out}, from -1 (black) to 1 (white).")
    for id_ in np.flatnonzero(counts[: ta.IGNORE]):
        print(f"{dataset.taxonomy.names[id_]:>20}  mean NDVI {sums[id_] / counts[id_]:+.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", metavar="SRC", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    main(**vars(parser.parse_args()))
