"""The API reference against the package."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import tasnir_a2d2 as ta
from tests.support import ROOT

pytest.importorskip("timm")
PAGE = (ROOT / "docs/api.md").read_text()
ENTRIES = dict(re.findall(r"^::: tasnir_a2d2\.(\S+)\n((?: .*\n)*)", PAGE, re.MULTILINE))
# Each name and member that the reference of release 0.1.0 showed.
RELEASED = (Path(__file__).parent / "api-0.1.0.txt").read_text().split()


def resolve(name):
    """The page names `draw.sheet` as `draw.sheet.sheet`, after its module."""
    value = ta
    for part in re.sub(r"\b(\w+)\.\1$", r"\1", name).split("."):
        value = getattr(value, part)
    return value


def shown_members(name):
    value, options = resolve(name), ENTRIES[name]
    if not inspect.isclass(value):
        return {name: value} if callable(value) else {}
    if listed := re.search(r"members: \[(.*?)\]", options, re.DOTALL):
        members = re.findall(r"\w+", listed[1])
    else:
        hidden = "|".join(re.findall(r'"!(.*?)"', options)) or "^_"
        members = [member for member in dir(value) if not re.search(hidden, member)]
    found = {m: inspect.getattr_static(value, m, None) for m in members}
    return {name: value} | {f"{name}.{m}": getattr(v, "__func__", v) for m, v in found.items()}


def test_the_page_lists_every_public_name_and_no_other():
    public = set(ta.__all__) - {"baselines", "draw", "synthetic"}
    for module in ta.baselines, ta.draw:
        public |= {f"{module.__name__.split('.')[1]}.{name}" for name in module.__all__}
    listed = {re.sub(r"\b(\w+)\.\1$", r"\1", name) for name in ENTRIES}
    assert {name for name in listed if not name.startswith("synthetic.")} == public
    assert all(resolve(name) is not None for name in ENTRIES)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_still_works(name):
    owner, _, member = name.rpartition(".")
    parent = resolve(owner) if owner else ta
    fields = getattr(parent, "__annotations__", {})
    if dataclasses.is_dataclass(parent):
        fields = [field.name for field in dataclasses.fields(parent)]
    assert hasattr(parent, member) or member in fields


@pytest.mark.parametrize("name", ENTRIES)
def test_each_function_describes_its_arguments_and_result(name):
    """Ruff checks the sections of a long docstring. This rules out a short one in the reference."""
    problems = []
    for title, value in shown_members(name).items():
        value = inspect.unwrap(value) if callable(value) else value
        if not inspect.isfunction(value):
            continue
        if value.__module__.split(".")[0] not in ("devkit", "baselines", "tasnir_a2d2"):
            continue
        text, signature = inspect.getdoc(value) or "", inspect.signature(value)
        arguments = signature.parameters.keys() - {"self", "cls"}
        problems += [f"{title}: {a}" for a in arguments if not re.search(rf"\n +\**{a}:", text)]
        if signature.return_annotation is not None and not re.search("Returns:|Yields:", text):
            problems.append(f"{title}: the result")
    assert not problems
