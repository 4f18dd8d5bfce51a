"""Samples and datasets in Jupyter."""

from base64 import b64encode
from html import escape

from devkit.dataset import Dataset
from devkit.display import Bundle
from devkit.errors import Error
from devkit.images import encode_jpeg
from devkit.sample import Sample
from tasnir_a2d2.draw.sheet import sheet
from tasnir_a2d2.summary import count_table, info


def bundle(value: Sample | Dataset) -> Bundle:
    try:
        body = _picture(value) if isinstance(value, Sample) else _table(value)
    except Error as error:
        body = f"<p>{escape(str(error))}</p>"
    return {"text/html": f"<p><code>{escape(repr(value))}</code></p>{body}"}


def _picture(sample: Sample) -> str:
    jpeg = b64encode(encode_jpeg(sheet(sample, panel_width=640), 88)).decode()
    return f'<img alt="{escape(sample.key)}" src="data:image/jpeg;base64,{jpeg}">'


def _table(dataset: Dataset) -> str:
    header, *rows = count_table(info(dataset))
    cells = [[f"<th>{escape(name)}</th>" for name in header]]
    cells += [[f"<td>{escape(cell)}</td>" for cell in row] for row in rows]
    return f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in cells)}</table>"
