"""The `export-model` command, which writes a trained network as one ONNX file."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from baselines.card import Card
from baselines.checkpoint import ONNX_SUFFIX, checkpoint_file
from baselines.inference.int8_loss import Int8Loss, calibration_pixels, divide_frames, measure_loss
from baselines.inference.predictor import Predictor, Run, RunLike, load_run
from devkit.core.dataset import Dataset, as_dataset
from devkit.datasets import open as open_dataset
from devkit.errors import MAX_WEIGHTS_BYTES, RequestError, needs_extra, reading
from devkit.reporting import warn
from devkit.storage.folder import file_at
from devkit.writing import require_outside, write_file

_EXPECTED_LOSS = 0.5  # in mIoU points


@dataclass(frozen=True)
class ExportedModel:
    """The result of `export_model`. It can be passed wherever a checkpoint is expected."""

    out: Path
    """The ONNX file."""
    card: Card
    """The recipe, the classes and the training frames, which the file also holds."""
    int8: Int8Loss | None = None
    """The measured loss of a quantised network, or None for float32."""
    stages: Path | None = None
    """The run's fitted stages beside the ONNX file, or None if it has none."""

    def __fspath__(self) -> str:
        return str(self.out)

    def __str__(self) -> str:
        card, (width, height) = self.card, self.card.geometry.size
        lines = [
            f"{card.recipe.model} in {'int8' if self.int8 else 'fp32'}, for "
            f"{len(card.taxonomy)} classes and trained at {width}x{height}, in {self.out}",
            self.stages and f"Keep {self.stages.name} beside it, for --stages.",
            self.int8,
        ]
        return "\n".join(str(line) for line in lines if line)


def export_model(
    run: RunLike,
    out: str | Path,
    *,
    int8: Dataset | str | PathLike[str] | None = None,
    trust_model: bool = False,
) -> ExportedModel:
    """Write a network as one ONNX file for any image size, which `load_run` runs without torch.

    The file holds the normalisation, the training scale and the classes. Before it is written, its
    logits are compared with PyTorch's at several sizes.

    Args:
        run: The network: a run's folder, a model file, the result of `train` or a loaded run.
        out: The file, whose name ends in `.onnx`. An earlier export is replaced.
        int8: Data, or its path, to quantise the network on. Frames of `train` calibrate it, and
            the loss is measured on frames of `val`. Data without these splits is halved.
        trust_model: Allow a plug-in model, whose checkpoint names code that loading runs. The
            exported file needs neither that code nor this option.

    Returns:
        The file's path and, with `int8`, the loss that was measured.

    Raises:
        RequestError: The run is not a checkpoint, `out` has another suffix or is another tool's
            file, or the model cannot be exported.
        MissingError: No frame of `int8` has the inputs of the network.
        DataError: The checkpoint or a frame is damaged.
    """
    with needs_extra("baselines"):
        from baselines.inference.export import export_graph, quiet
        from baselines.inference.onnx_backend import OnnxBackend, encode_onnx, has_checksum
        from baselines.inference.quantize import quantized

    source = run.file if isinstance(run, Run) else checkpoint_file(run)
    if source.suffix.lower() == ONNX_SUFFIX:
        raise RequestError(f"{source} is already exported. Name the run that it came from.")
    data = open_dataset(int8) if isinstance(int8, str | PathLike) else int8
    data = None if data is None else as_dataset(data)
    out = require_outside(() if data is None else data.roots, out)
    if out.suffix.lower() != ONNX_SUFFIX or out.is_dir():
        raise RequestError(f"{out} is not the name of an ONNX file, such as model.onnx.")
    if out.exists() and not has_checksum(_read(out)):
        raise RequestError(f"{out} exists, and is not an earlier export. Choose another name.")
    loaded = load_run(run, device="cpu", precision="fp32", trust_model=trust_model)
    card, loss = loaded.card, None
    frames = None if data is None else divide_frames(card, data)
    graph = export_graph(loaded.network, card)
    content = encode_onnx(graph, card, loaded.digest, "float32")
    if frames:
        fp32 = Predictor(OnnxBackend(content), card)
        with quiet():
            graph = quantized(graph, calibration_pixels(card, frames[0]))
        content = encode_onnx(graph, card, loaded.digest, "int8")
        loss = measure_loss(fp32, Predictor(OnnxBackend(content), card), *frames)
        if (lost := loss.miou_loss or 0) > _EXPECTED_LOSS:
            warn(f"int8 loses {lost:.2f} mIoU. If that is too much, export without --int8.")
    write_file(out, content)
    return ExportedModel(out, card, loss, _copy_stages(loaded, out.parent))


def _copy_stages(run: Run, folder: Path) -> Path | None:
    """Copy the stages that were saved with a run into a folder, where its export finds them."""
    from baselines.postprocess.stages import stages_file

    if not (source := stages_file(run)).is_file():
        return None
    if not (copy := stages_file(run, folder)).exists():
        write_file(copy, _read(source))
    elif _read(copy) != _read(source):
        warn(f"{copy} differs from the run's stages, and was kept. To replace it, delete it first.")
    return copy


def _read(file: Path) -> bytes:
    with reading(file):
        return file_at(file).read(MAX_WEIGHTS_BYTES)
