"""Recipes: every setting of a training run, from a built-in name or a TOML file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from baselines.recipes.fields import Recipe
from devkit.errors import DataError, RequestError, reading, unknown
from devkit.limits import MAX_SETTINGS_BYTES
from devkit.storage.folder import file_at, names_a_file
from devkit.text import parse_toml

__all__ = ["Recipe", "RecipeLike", "built_in_recipes", "load_recipe"]

RecipeLike = Recipe | str | PathLike[str]
_BUILT_IN = Path(__file__).parent


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(which: RecipeLike = "quick", **overrides: Any) -> Recipe:
    """A built-in recipe by name, or a user's from its file, with some fields replaced.

    A file may start from a built-in recipe with `base = "NAME"`.
    """
    recipe = which if isinstance(which, Recipe) else _read(which)
    return _updated(recipe, overrides)


def _read(which: str | PathLike[str]) -> Recipe:
    built_in = which in built_in_recipes()
    path = _BUILT_IN / f"{which}.toml" if built_in else Path(which).expanduser()
    if not names_a_file(path):
        raise unknown("recipe", str(which), [*built_in_recipes(), "the path of a TOML file"])
    with reading(path, "a recipe"):
        fields = parse_toml(file_at(path).read(MAX_SETTINGS_BYTES), dict[str, Any])
        if not fields:
            raise DataError(path, 'sets no field. Start it with a line such as: base = "quick"')
        base = fields.pop("base", None)
        if base is not None and base not in built_in_recipes():
            raise unknown("base recipe", base, built_in_recipes())
        return _updated(_read(base) if base else Recipe(), _beside(path, fields))


def _beside(recipe_file: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Files that a recipe names are looked for beside it first."""
    for name in {"weights", "taxonomy"} & fields.keys():
        if (file := recipe_file.parent / str(fields[name])).is_file():
            fields = {**fields, name: str(file.resolve())}
    return fields


def _updated(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    for name in changes:
        if name not in Recipe.__struct_fields__:
            raise unknown("recipe field", name, Recipe.__struct_fields__)
    fields = msgspec.to_builtins({**msgspec.structs.asdict(recipe), **changes}, enc_hook=str)
    for field in msgspec.inspect.type_info(Recipe).fields:  # type: ignore[attr-defined]
        choices = getattr(field.type, "values", None)
        if choices and str(fields[field.name]) not in map(str, choices):
            raise unknown(field.name, fields[field.name], choices)
    try:
        return msgspec.convert(fields, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The recipe is invalid: {error}".replace("$.", "")) from None
