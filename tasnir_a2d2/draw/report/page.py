"""Render a report's template, with the filters that all reports share."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from devkit.arrays import UInt8s
from devkit.core.taxonomy import Taxonomy
from devkit.formats.images import encode_jpeg, encode_png


def render(template: str, **values: Any) -> str:
    """Render a template of this package that extends `page.html`. Its macros see `values` too."""
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,  # so that names from users' files stay text
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(photo=_image_url, mask=_mask_url, fixed=_fixed, signed=_signed)
    templates.globals.update(zip=zip, **values)
    return templates.get_template(template).render()


def _image_url(image: UInt8s) -> str:
    return f"data:image/jpeg;base64,{b64encode(encode_jpeg(image, 85)).decode()}"


def _mask_url(ids: UInt8s, taxonomy: Taxonomy) -> str:
    return f"data:image/png;base64,{b64encode(encode_png(taxonomy.palette[ids])).decode()}"


def _fixed(value: float | None, digits: int = 2) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}f}"


def _signed(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:+z.{digits}f}"
