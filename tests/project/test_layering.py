"""The layout shows the design: imports point one way, and each thing has one home."""

import ast
import collections
import re
from pathlib import Path

import pytest

import meshpar as mp

SOURCE = Path(mp.__file__).parent
MANUAL = (Path(__file__).parents[2] / "docs/internals.md").read_text("utf-8")
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in SOURCE.rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def parts_from_the_top():
    """The manual's table is the order, so it cannot go stale."""
    cells = re.findall(r"^\| (`.*?`) \|", MANUAL[MANUAL.index("## The code") : MANUAL.index("## Adding a rule")], re.M)
    return [name.removesuffix(".py").strip("/").replace("/", ".") for name in re.findall("`(.*?)`", " ".join(cells))]


def part_of(module, parts):
    return max((part for part in parts if f"{module}.".startswith(f"{part}.")), key=len)


def test_imports_point_down_the_manuals_table():
    parts, upward = parts_from_the_top(), []
    for module in MODULES.keys() - {"__init__"}:
        for name in (name.removeprefix("meshpar.") for name in imports(MODULES[module]) if name.startswith("meshpar.")):
            if name not in mp.__all__ and parts.index(part_of(name, parts)) < parts.index(part_of(module, parts)):
                upward.append((module, name))
    assert upward == []


def test_only_compat_imports_what_is_private_to_jax():
    assert {module for module, tree in MODULES.items() if any("._src" in name for name in imports(tree))} == {"compat"}


@pytest.mark.parametrize(
    "path", sorted(SOURCE.glob("planner/**/*.py")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_the_planner_knows_nothing_of_pipelines(path):
    assert re.findall("(?i)pipeline|stage", path.read_text("utf-8")) == []


def test_one_name_is_one_type():
    homes = collections.defaultdict(list)
    for module, tree in MODULES.items():
        for node in () if module.startswith("demo.") else tree.body:
            name = getattr(node.targets[0], "id", "") if isinstance(node, ast.Assign) else getattr(node, "name", "")
            homes[name] += [module] if re.match("[A-Z][a-z]", name) else []
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
