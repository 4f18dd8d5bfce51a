"""The benchmark's report, which is one HTML page that needs no script and no network."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from baselines.benchmark.score import RunBenchmark
from baselines.postprocess.nir_fusion import INDEX_RANGES, PAPER_BINS, class_histograms
from baselines.selection import training_frames_note
from devkit.arrays import UInt8s
from devkit.core.taxonomy import Taxonomy
from devkit.formats.images import encode_jpeg, encode_png


def report_page(benchmarks: Sequence[RunBenchmark], comparison: Sequence[dict[str, Any]]) -> str:
    """Render the HTML of `report.html`, with a section for each checkpoint."""
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,  # so that names from users' files stay text
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(photo=_image_url, mask=_mask_url, fixed=_fixed, signed=_signed)
    templates.globals.update(zip=zip, PAPER_BINS=PAPER_BINS, INDEX_RANGES=INDEX_RANGES)
    templates.globals.update(histograms=class_histograms, training_frames_note=training_frames_note)
    return templates.get_template("page.html").render(benchmarks=benchmarks, comparison=comparison)


def _image_url(image: UInt8s) -> str:
    return f"data:image/jpeg;base64,{b64encode(encode_jpeg(image, 85)).decode()}"


def _mask_url(ids: UInt8s, taxonomy: Taxonomy) -> str:
    return f"data:image/png;base64,{b64encode(encode_png(taxonomy.palette[ids])).decode()}"


def _fixed(value: float | None, digits: int = 2) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}f}"


def _signed(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:+z.{digits}f}"
