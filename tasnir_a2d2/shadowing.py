"""Two of our packages have common names, which a user's own code can hide."""

from importlib.util import find_spec
from pathlib import Path


def require_ours(package: str) -> None:
    """Raise an `ImportError` if importing `package` would find another package of that name."""
    spec = find_spec(package)
    ours = Path(__file__).resolve().parents[1] / package / "__init__.py"
    if spec and spec.origin and Path(spec.origin).resolve() == ours:
        return
    other = spec and (spec.origin or next(iter(spec.submodule_search_locations or []), None))
    raise ImportError(
        f"Another package named {package!r} ({other}) shadows the one that tasnir-a2d2 installs. "
        "Rename it, or run from a folder where it cannot be imported."
    )
