"""The benchmark's report: one HTML page with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from baselines.benchmark.score import Trial
from baselines.postprocess.nir_fusion import PAPER_BINS, RANGES, histograms
from baselines.selection import training_frames_note
from devkit.arrays import UInt8s
from devkit.core.taxonomy import Taxonomy
from devkit.formats.images import encode_jpeg, encode_png


def report_page(trials: Sequence[Trial], comparison: Sequence[dict[str, Any]]) -> str:
    """Every value is escaped on its way in, so that names from users' files stay text."""
    pages = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(photo=_photo, mask=_mask, fixed=_fixed, signed=_signed)
    pages.globals.update(histograms=histograms, PAPER_BINS=PAPER_BINS, RANGES=RANGES, zip=zip)
    pages.globals.update(training_frames_note=training_frames_note)
    return pages.get_template("page.html").render(trials=trials, comparison=comparison)


def _photo(image: UInt8s) -> str:
    return f"data:image/jpeg;base64,{b64encode(encode_jpeg(image, 85)).decode()}"


def _mask(ids: UInt8s, taxonomy: Taxonomy) -> str:
    return f"data:image/png;base64,{b64encode(encode_png(taxonomy.palette[ids])).decode()}"


def _fixed(value: float | None, digits: int = 2) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}f}"


def _signed(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:+z.{digits}f}"
