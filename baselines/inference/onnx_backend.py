"""The ONNX file of `a2d2 export-model`, and the backend that runs it in ONNX Runtime.

The file's metadata holds the network's card. Its last entry is a CRC-32 of all bytes before that
entry, since ONNX has no checksum, and would run damaged weights.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from isal import isal_zlib
from llvmlite.binding import get_host_cpu_features
from loky import cpu_count
from typing_extensions import override

from baselines.card import FORMAT_VERSION, Card
from baselines.checkpoint import CARD_KEY
from baselines.inference.backend import Backend, Logits
from baselines.recipes import Precision
from baselines.tensor_file import decode_header
from devkit.arrays import Array, Floats32
from devkit.errors import (
    MAX_WEIGHTS_BYTES,
    DataError,
    RequestError,
    needs_extra,
    reading,
    unknown,
)
from devkit.storage.folder import file_at

if TYPE_CHECKING:
    import onnx

# ONNX Runtime would send usage data to Microsoft. It reads this variable when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
with needs_extra("onnx"):
    import onnxruntime

INPUT, OUTPUT = "image", "logits"
_EXPECTED = "an ONNX file of `a2d2 export-model`"
_CHECKSUM_ENTRY = b"\x72\x11\x0a\x05crc32\x12\x08"  # protobuf for a metadata entry with 8 digits
_CHECKSUM_BYTES = len(_CHECKSUM_ENTRY) + 8
_ONLY_FATAL_LOGS = 4  # errors still arrive as exceptions


class ExportHeader(msgspec.Struct, frozen=True):
    """What an exported file says about its network."""

    format_version: int
    card: Card
    checkpoint: str
    """The digest of the checkpoint that was exported."""
    dtype: str
    """`float32` or `int8`."""


def encode_onnx(model: "onnx.ModelProto", card: Card, checkpoint: str, dtype: str) -> bytes:
    """Set the metadata of a model, and serialise it. The plain entries are for other programs."""
    entries = {
        CARD_KEY: ExportHeader(FORMAT_VERSION, card, checkpoint, dtype),
        "classes": card.taxonomy.names,
        "channels": ("red", "green", "blue", "nir")[: card.recipe.in_channels],
        "training_size": card.geometry.size,
        "training_scale": card.geometry.scale,
        "window": card.recipe.window,
    }
    del model.metadata_props[:]
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=msgspec.json.encode(value).decode())
    return _with_checksum(model.SerializeToString())


def _with_checksum(model: bytes) -> bytes:
    """Append the checksum to a serialised model. Protobuf reads it as one more metadata entry."""
    return model + _CHECKSUM_ENTRY + b"%08x" % isal_zlib.crc32(model)


def has_checksum(model: bytes) -> bool:
    """Tell whether a serialised model ends with the checksum that `encode_onnx` adds."""
    return model[-_CHECKSUM_BYTES:].startswith(_CHECKSUM_ENTRY)


def as_levels(pixels: Array) -> Floats32:
    """Convert (H, W, C) uint8 or uint16 pixels into the model's (1, H, W, C) input in 0..255."""
    levels = pixels[None].astype(np.float32, order="C")
    return levels / np.float32(257) if pixels.dtype == np.uint16 else levels


class OnnxBackend(Backend):
    """A serialised ONNX model in ONNX Runtime, by default on the CPU."""

    def __init__(self, model: bytes, device: str = "cpu", threads: int | None = None) -> None:
        self.device, self.dtype = device, "float32"
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_LOGS
        # ONNX Runtime's own default ignores the limits of a container and of a job's workers.
        limit = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = threads or int(limit if limit.isdecimal() else cpu_count())
        # Idle threads would keep the cores from the work between two frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not _has_vnni():  # the fast int8 kernels would overflow, and change the labels
            options.add_session_config_entry("session.x64quantprecision", "1")
        self.network = onnxruntime.InferenceSession(model, options, _providers(device))

    @override
    def logits(self, pixels: Array) -> Logits:
        return self.network.run([OUTPUT], {INPUT: as_levels(pixels)})[0][0]


def read_onnx(
    file: Path, device: str | None, precision: Precision
) -> tuple[ExportHeader, OnnxBackend]:
    """Load a file that `a2d2 export-model` wrote.

    Args:
        file: The ONNX file.
        device: `cpu`, which is the default, `cuda` or `cuda:N`.
        precision: `auto`, or `fp32` for a file that is not quantised.

    Returns:
        The file's header, and its network.

    Raises:
        DataError: The file is damaged, comes from another tool, or has a later format version.
        RequestError: The device or the precision is not available.
    """
    _providers(device := device or "cpu")  # a wrong device is no fault of the file
    with reading(file, _EXPECTED):
        model = file_at(file).read(MAX_WEIGHTS_BYTES)
        if has_checksum(model) and _with_checksum(model[:-_CHECKSUM_BYTES]) != model:
            raise DataError(file, "is damaged: its content does not match its checksum")
        backend = OnnxBackend(model, device)
        if (text := backend.network.get_modelmeta().custom_metadata_map.get(CARD_KEY)) is None:
            raise DataError(
                file,
                "was not written by `a2d2 export-model`, so its classes and preprocessing are "
                "unknown. Run it yourself, and pass its masks to `evaluate --predictions` or its "
                "logits to `benchmark --logits`",
            )
        header = decode_header(file, text, ExportHeader, FORMAT_VERSION)
    backend.dtype = header.dtype
    if precision != "auto" and (precision, header.dtype) != ("fp32", "float32"):
        raise RequestError(f"{file} computes in {header.dtype}. Leave out --precision {precision}.")
    return header, backend


def _has_vnni() -> bool:
    """Tell whether the CPU has VNNI. ONNX Runtime's own test overlooks it on some CPUs."""
    with suppress(RuntimeError):  # LLVM cannot list the features of some ARM CPUs
        features = get_host_cpu_features()
        return bool(features.get("avx512vnni") or features.get("avxvnni"))
    return False


def _providers(device: str) -> list[Any]:
    """Return ONNX Runtime's execution providers for a device."""
    kind, _, index = device.partition(":")
    if device == "cpu":
        return ["CPUExecutionProvider"]
    if kind != "cuda" or not (index or "0").isdecimal():
        raise RequestError(unknown("device", device, ["cpu", "cuda", "cuda:N"]))
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise RequestError("An ONNX file needs onnxruntime-gpu, not onnxruntime, for a GPU.")
    return [("CUDAExecutionProvider", {"device_id": int(index or 0)}), "CPUExecutionProvider"]
