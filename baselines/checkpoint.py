"""Checkpoints: tensor files whose header is a network's `Card`.

Only encoding and reading them needs torch.
"""

import hashlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from baselines.card import FORMAT_VERSION, Card
from baselines.tensor_file import encode_tensor_file, read_tensor_file
from devkit.errors import RequestError, reading
from devkit.storage.folder import names_a_file

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
MODEL_FILE = "model.safetensors"
ONNX_SUFFIX = ".onnx"
CARD_KEY = "tasnir_a2d2"
_EXPECTED = "a checkpoint of `a2d2 train`"


def checkpoint_file(run: str | PathLike[str]) -> Path:
    """Return the path of the model file, given a run's folder or the file itself."""
    path = Path(run).expanduser().absolute()
    file = path / MODEL_FILE if path.is_dir() else path
    if not names_a_file(file):
        raise RequestError(
            f"{file} does not exist. Name the folder that `a2d2 train` wrote, or the file that "
            "`a2d2 export-model` wrote."
        )
    return file


def file_digest(file: Path) -> str:
    """Return the first 16 hexadecimal digits of a file's SHA-256."""
    with reading(file), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def encode_checkpoint(tensors: Mapping[str, "Tensor"], card: Card) -> bytes:
    """Encode the weights of a model, or the state of a run, with their card."""
    from safetensors.torch import save

    # The tensors are copied, since safetensors refuses shared memory, as in tied weights.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return encode_tensor_file(plain, CARD_KEY, card, save)


def read_checkpoint(file: Path) -> tuple[Card, Tensors]:
    """Read the card and tensors of a model or a run's state. Damage raises `DataError`."""
    if file.suffix.lower() == ONNX_SUFFIX:
        raise RequestError(f"{file} is only for inference. Name the run that it came from.")
    return read_tensor_file(file, CARD_KEY, Card, FORMAT_VERSION, _EXPECTED, "pt")
