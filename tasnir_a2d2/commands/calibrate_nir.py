"""The command that registers a NIR camera to a visible one."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from devkit.arrays import Floats
from devkit.calibration.nir.fitting import Matches
from devkit.calibration.nir.pyramid import Pyramid
from devkit.calibration.nir.registration import ImagePair, NirFit, register
from devkit.core.dataset import Dataset, as_dataset
from devkit.core.sample import Sample
from devkit.datasets.image_folder.layout import LAYOUT_FILE
from devkit.datasets.image_folder.unregistered import UnregisteredPairs
from devkit.errors import RequestError
from devkit.formats import images
from tasnir_a2d2.draw.calibration import draw_registration
from tasnir_a2d2.jobs.result_folder import new_folder, save

_PICTURE = "before_after.png"
_MAX_PAIRS = 100
_GOOD_SHARE = 0.8  # of the matches, which the homography should fit


@dataclass(frozen=True, eq=False)
class NirRegistration:
    """The registration of a NIR camera, and how well it fits. Printing it gives a table."""

    path: Path
    """The new `dataset.toml`."""
    destination: str
    """The path in the data set to which you copy that file in order to use it."""
    homography: Floats
    """The (3, 3) `vis_from_nir`, between undistorted pixels if the folder states its lenses."""
    pairs: dict[str, dict[str, float]]
    """For each frame that was used, the number of `matches`, and their median distance in visible
    pixels with the folder's present registration (`before_px`) and with this one (`after_px`)."""
    notes: tuple[str, ...]
    """Remarks for the user, such as why a frame was not used."""

    def __str__(self) -> str:
        width = max(map(len, ["pair", *self.pairs]))
        rows = (
            f"{key:<{width}}  {row['matches']:7}  {row['before_px']:6.2f} px  "
            f"{row['after_px']:5.2f} px"
            for key, row in self.pairs.items()
        )
        use = (
            f"{self.path.with_name(_PICTURE)} shows the result.\nTo use it, copy {self.path} "
            f"to {self.destination}. It keeps all other settings of the folder."
        )
        return "\n".join(
            [f"{'pair':<{width}}  matches     before     after", *rows, *self.notes, use]
        )


def calibrate_nir(data: Dataset | Sample, out: str | Path, *, pairs: int = 12) -> NirRegistration:
    """Find the homography between a NIR and a visible camera from their images.

    The cameras may differ in resolution, field of view and rotation. No target is needed.

    Args:
        data: Frames of one folder of images, all taken with the same two cameras.
        out: A new or empty folder for `dataset.toml`, a comparison image and a report.
        pairs: The largest number of frames to use, from 1 to 100. They are evenly spaced.

    Returns:
        The registration. It takes effect once you copy its `dataset.toml` into the folder.

    Raises:
        UndeterminedError: The images cannot be matched or show a repeating pattern, too little of
            the view has detail, or the pairs disagree.
        MissingError: No frame has NIR.
        RequestError: The data is not one folder of images or has a view that moves pixels, `pairs`
            is out of range, or `out` is in use or lies inside the data set.
        DataError: An image is unreadable, or has another size than the others of its camera.
    """
    if not isinstance(pairs, Integral) or not 1 <= pairs <= _MAX_PAIRS:
        raise RequestError(f"pairs (--pairs) must be from 1 to {_MAX_PAIRS}, not {pairs!r}.")
    frames = UnregisteredPairs.of(dataset := as_dataset(data), pairs)
    with new_folder(dataset.roots, out) as folder:
        pyramids = {key: ImagePair(*map(Pyramid.of, frames.read(key))) for key in frames.rows}
        fit = register(pyramids)
        shown = max(fit.matches, key=lambda key: len(fit.matches[key]))
        before = pyramids[shown].stretch() if frames.stated is None else frames.stated
        rows = {key: _row(found, before, fit.vis_from_nir) for key, found in fit.matches.items()}
        result = NirRegistration(
            folder / LAYOUT_FILE, frames.description_path, fit.vis_from_nir, rows, _notes(fit)
        )
        picture = draw_registration(shown, pyramids[shown], before, fit)
        files = {
            LAYOUT_FILE: frames.description_with(fit.vis_from_nir).encode(),
            _PICTURE: images.encode_png(picture),
        }
        report = {
            "settings": {"sources": dataset.roots, "keys": [*frames.rows]},
            "homography": fit.vis_from_nir.tolist(),
            "pairs": rows,
            "notes": result.notes,
        }
        save(folder, files, report)
    return result


def _row(matches: Matches, before: Floats, after: Floats) -> dict[str, float]:
    before_px, after_px = (float(np.median(matches.distances(one))) for one in (before, after))
    return {"matches": len(matches), "before_px": before_px, "after_px": after_px}


def _notes(fit: NirFit) -> tuple[str, ...]:
    notes = [f"{key} was not used: {why}." for key, why in fit.left_out.items()]
    matches = Matches.joined([*fit.matches.values()])
    if (share := matches.support(fit.vis_from_nir) / len(matches)) < _GOOD_SHARE:
        notes.append(
            f"{1 - share:.0%} of the matches stay more than {matches.tolerance:.1f} px off. The "
            "usual causes are parallax, which no homography removes, and lens distortion, which "
            f"you can state under [image_lens] and [nir_lens] in {LAYOUT_FILE}."
        )
    return tuple(notes)
