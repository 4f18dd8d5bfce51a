"""The application of fitted stages to one frame."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from baselines.card import InputGeometry
from baselines.inference.backend import arg_max
from baselines.postprocess.crf import DenseCrf
from baselines.postprocess.frame import FrameImages, LogitFrame, resized_planes
from baselines.postprocess.kernels import best_classes, in_parts
from baselines.postprocess.nir_correction import ClassProbabilities, Grid
from baselines.postprocess.nir_fusion import NirBands, fuse_index, fusion_table
from baselines.postprocess.pipeline import Band, Crf, Fusion, NirInput, Pipeline, Temperature
from baselines.postprocess.temperature import softmax
from devkit.arrays import Array, Floats32, UInt8s
from devkit.core.sample import Sample
from devkit.formats.images import Size

if TYPE_CHECKING:
    from baselines.postprocess.stages import Stages

_SAME_SCALE = 0.02
_PIXELS_PER_TASK = 50_000


class PipelineRunner:
    """A runner of pipelines on one frame. It reuses every step that they have in common.

    Fusion and the CRF run at the scale that they were fitted at, since their widths count pixels.
    The results are in the frame's own pixels.
    """

    def __init__(self, stages: "Stages", frame: LogitFrame) -> None:
        self._stages, self.frame = stages, frame
        self._temperatures: dict[Temperature, Floats32] = {}
        self._calibrated: dict[Temperature, Floats32] = {}
        self._bands: dict[NirInput, NirBands] = {}
        self._last_crf: dict[object, DenseCrf] = {}

    def labels(self, pipeline: Pipeline) -> UInt8s:
        """Compute the (H, W) class ids after the stages of a pipeline."""
        fusion, logits = pipeline.fusion, self.frame.logits
        if not (fusion or pipeline.crf):  # a temperature changes no label
            return arg_max(logits)
        if pipeline.crf or not fusion or fusion.method != "evidence" or self._is_resized:
            return arg_max(self.probabilities(pipeline))
        # The product is largest where the sum of logarithms is, which needs no softmax.
        temperatures = self._fitted_temperatures(pipeline.temperature).ravel()
        cells = self.bands(pipeline.nir).cells(fusion.index).ravel()
        terms = np.log(self._table(fusion, pipeline.nir))
        task = partial(best_classes, logits.reshape(len(logits), -1), temperatures, cells, terms)
        return in_parts(task, len(cells), _PIXELS_PER_TASK).reshape(logits.shape[1:])

    def probabilities(self, pipeline: Pipeline) -> Floats32:
        """Compute the (K, H, W) class probabilities after the stages of a pipeline."""
        if not (pipeline.fusion or pipeline.crf):
            return softmax(self.frame.logits, self.temperatures(pipeline.temperature))
        if (kind := pipeline.temperature) not in self._calibrated:
            self._calibrated[kind] = softmax(self._fitted.logits, self._fitted_temperatures(kind))
        probs = calibrated = self._calibrated[kind]
        if fusion := pipeline.fusion:
            cells = self.bands(pipeline.nir).cells(fusion.index)
            probs = fuse_index(probs, cells, self._table(fusion, pipeline.nir), fusion)
        if crf := pipeline.crf:
            weights = crf.appearance_weight, crf.smoothness_weight
            probs = self._dense_crf(crf, pipeline.nir).refine(probs, *weights, crf.iterations)
            if pipeline.nir == "corrected":  # this CRF was not tuned for pixels without NIR
                np.copyto(probs, calibrated, where=~self.bands(pipeline.nir).mask)
        return resized_planes(probs, self.frame.sample.size)

    def temperatures(self, kind: Temperature) -> Floats32:
        """Return the (H, W) temperatures of the frame's pixels."""
        fitted = self._fitted_temperatures(kind)[None]
        return np.asarray(resized_planes(fitted, self.frame.sample.size)[0])

    def bands(self, nir: NirInput) -> NirBands:
        """Return the NIR that a pipeline gets, at the scale that the stages were fitted at."""
        if nir not in self._bands:
            self._bands[nir] = nir_input(self._stages, self._fitted, nir, self._grid_probabilities)
        return self._bands[nir]

    @cached_property
    def _fitted(self) -> LogitFrame:
        return self.frame.resized(_fitted_size(self._stages, self.frame.sample))

    @property
    def _is_resized(self) -> bool:
        return self._fitted is not self.frame

    def _fitted_temperatures(self, kind: Temperature) -> Floats32:
        if kind not in self._temperatures:
            frame, network = self._fitted, self._stages.temperature
            self._temperatures[kind] = network.temperatures(frame.logits, frame.image, kind)
        return self._temperatures[kind]

    def _grid_probabilities(self, grid: Grid) -> Floats32:
        return softmax(self._fitted.logits[:, *grid], self._stages.temperature.overall)

    def _table(self, fusion: Fusion, nir: NirInput) -> Floats32:
        tables = self._stages.tables
        if (fusion, nir) not in tables:
            tables[fusion, nir] = fusion_table(self._stages.histograms[nir, fusion.index], fusion)
        return tables[fusion, nir]

    def _dense_crf(self, crf: Crf, nir: NirInput) -> DenseCrf:
        widths = crf.theta_alpha, crf.theta_beta, crf.theta_gamma
        if (kernels := (crf.guide, nir, crf.index_gain, widths)) not in self._last_crf:
            guide = np.dstack([self._guide(band, nir, crf.index_gain) for band in crf.guide])
            # The range is stated, so that a dark frame or a large gain is not scaled.
            model = DenseCrf(guide, *widths, self._stages.crf_backend, guide_range=(0, 255))
            self._last_crf = {kernels: model}
        return self._last_crf[kernels]

    def _guide(self, band: Band, nir: NirInput, index_gain: float) -> Array:
        if band == "vis":
            return self._fitted.image
        bands = self.bands(nir)
        return bands.nir_guide() if band == "nir" else bands.index_guide(band, index_gain)


def nir_input(
    stages: "Stages", frame: FrameImages, nir: NirInput, probabilities: ClassProbabilities
) -> NirBands:
    """Prepare one kind of NIR. The correction needs to know which classes the frame shows."""
    bands = frame.uncorrected(nir)
    return bands if nir == "raw" else stages.references[nir].corrected(bands, probabilities)


def _fitted_size(stages: "Stages", sample: Sample) -> Size:
    """Return the size at which a frame's objects are as large as in the validation frames."""
    if stages.geometry is None:
        return sample.size
    stored = sample.as_stored()
    wanted = np.divide(stages.geometry.input_size(stored), stored.size)
    zoom = wanted / InputGeometry.of(sample).scale
    if np.allclose(zoom, 1, atol=_SAME_SCALE):
        return sample.size
    width, height = np.multiply(sample.size, zoom).round().clip(min=1)
    return int(width), int(height)
