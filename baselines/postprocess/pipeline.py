"""Which stages follow the network, with what settings. Needs no torch."""

from typing import Literal, Self

from msgspec import Struct, structs

Index = Literal["ndvi", "evi"]
Band = Literal["vis", "nir", "ndvi", "evi"]
Method = Literal["histogram", "evidence"]
Temperature = Literal["none", "global", "local"]

INDICES: tuple[Index, ...] = ("ndvi", "evi")
TEMPERATURES: tuple[Temperature, ...] = ("none", "global", "local")
NETWORK, BEST = "network", "best"
PAPER_BETA = 0.75


class Fusion(Struct, frozen=True):
    method: Method
    index: Index
    weight: float
    """The histogram's beta, or the likelihood's exponent."""
    brightness: bool = False
    """Whether the likelihood is that of the index and NIR's brightness together."""
    prior: float = 0
    """The exponent of the classes' sizes, which offsets a network that favours rare ones."""


class Crf(Struct, frozen=True):
    """By default the paper's two widths, with the usual values for what it leaves open."""

    guide: tuple[Band, ...]
    index_gain: float = 1
    """Stretches an index in the guide beyond 0..255, so that it counts for more than colour."""
    theta_alpha: float = 10
    theta_beta: float = 13
    theta_gamma: float = 3
    appearance_weight: float = 10
    smoothness_weight: float = 3
    iterations: int = 5


class Pipeline(Struct, frozen=True):
    temperature: Temperature = "local"
    fusion: Fusion | None = None
    crf: Crf | None = None

    @property
    def uses_nir(self) -> bool:
        return bool(self.fusion or (self.crf and self.crf.guide != ("vis",)))

    def setting(self, name: str) -> float:
        """A number of the fusion or of the CRF."""
        return float(getattr(getattr(self, _stage_with(name)), name))

    def with_setting(self, name: str, value: float) -> Self:
        stage = _stage_with(name)
        changed = structs.replace(getattr(self, stage), **{name: value})
        return structs.replace(self, **{stage: changed})


def _stage_with(setting: str) -> str:
    return "fusion" if setting in Fusion.__struct_fields__ else "crf"


_NDVI, _EVI = (Fusion("histogram", index, PAPER_BETA) for index in INDICES)
PAPER_ROWS = {
    NETWORK: Pipeline("none"),
    "lts+ndvi": Pipeline(fusion=_NDVI),
    "lts+evi": Pipeline(fusion=_EVI),
    "lts+ndvi+crf-ndvi": Pipeline(fusion=_NDVI, crf=Crf(("ndvi",))),
    "lts+evi+crf-evi": Pipeline(fusion=_EVI, crf=Crf(("evi",))),
    "lts+crf-vis": Pipeline(crf=Crf(("vis",))),
}
"""Table II, in its order."""
ABLATION_ROWS = {
    "lts+crf-nir": Pipeline(crf=Crf(("nir",))),
    "crf-vis": Pipeline("none", crf=Crf(("vis",))),
}


def group_of(row: str) -> str:
    """Where a row comes from: paper, ablation, tuned or best."""
    groups = {"paper": PAPER_ROWS, "ablation": ABLATION_ROWS, BEST: [BEST]}
    return next((group for group, rows in groups.items() if row in rows), "tuned")
