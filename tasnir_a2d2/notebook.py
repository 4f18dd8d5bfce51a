"""The HTML of samples and datasets in Jupyter. An entry point in pyproject.toml registers it."""

from base64 import b64encode
from html import escape

from devkit.core.dataset import Dataset
from devkit.core.sample import Sample
from devkit.errors import Error
from devkit.formats.images import encode_jpeg
from tasnir_a2d2.commands.info import count_table, info
from tasnir_a2d2.draw import sheet


def notebook_html(value: Sample | Dataset) -> str:
    """Render a sample as its sheet of images, and a dataset as its table of counts."""
    try:
        body = _sheet_html(value) if isinstance(value, Sample) else _table_html(value)
    except Error as error:
        body = f"<p>{escape(str(error))}</p>"
    return f"<p><code>{escape(repr(value))}</code></p>{body}"


def _sheet_html(sample: Sample) -> str:
    jpeg = b64encode(encode_jpeg(sheet(sample, panel_width=640), 88)).decode()
    return f'<img alt="{escape(sample.key)}" src="data:image/jpeg;base64,{jpeg}">'


def _table_html(dataset: Dataset) -> str:
    header, *rows = count_table(info(dataset))
    cells = [[f"<th>{escape(name)}</th>" for name in header]]
    cells += [[f"<td>{escape(cell)}</td>" for cell in row] for row in rows]
    return f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in cells)}</table>"
