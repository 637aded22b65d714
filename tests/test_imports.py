"""Imports point one way, and importing the package stays light."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import policyhead

PACKAGE = Path(policyhead.__file__).parent

# Each part may import itself and the rows above its own. So the kernels and the head know no
# objective, and nothing in the core knows a drop-in, a trainer or the command line.
LAYERS = [
    {"_runtime"},
    {"_kernels"},
    {"_backends"},
    {"_head"},
    {"_loss", "_packing"},
    {"advantages", "objectives", "testing"},
    {"_hf"},
    {"_update"},
    {"_sample"},
    {"integrations"},
    {"_released", "compat", "_train"},
    {"train"},
    {"_cli"},
    {"__main__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
LEAVES = {part for part in DEPTH if DEPTH[part] >= DEPTH["_hf"]}


def imported_by(part):
    """Dotted names, those imported inside functions included."""
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_used_by(part):
    """`__init__` stands for the package's top-level names."""
    paths = [[*name.split("."), ""] for name in imported_by(part)]
    inner = {path[1] for path in paths if path[0] == "policyhead"}
    return {name if name in DEPTH else "__init__" for name in inner} - {part}


def libraries_used_by(part):
    roots = {name.partition(".")[0] for name in imported_by(part)}
    return roots - sys.stdlib_module_names - {"policyhead"}


def test_every_part_has_a_layer():
    parts = {file.relative_to(PACKAGE).with_suffix("").parts[0] for file in PACKAGE.rglob("*.py")}
    assert parts == {*DEPTH, "__init__"}


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_a_part_imports_only_what_lies_beneath_it(part):
    allowed = {other for other in DEPTH if DEPTH[other] < DEPTH[part]}
    assert parts_used_by(part) <= allowed | ({"__init__"} if part in LEAVES else set())


def test_the_package_takes_only_patch_unpatch_and_the_update_from_the_leaves():
    names = [name.split(".") for name in imported_by("__init__")]
    assert {name[-1] for name in names if name[1] in LEAVES - {"_update", "_sample"}} == {
        "patch",
        "unpatch",
        "_released",
    }


@pytest.mark.parametrize("part", ["objectives", "advantages"])
def test_objectives_know_no_vocabulary(part):
    assert not parts_used_by(part) & {"_head", "_backends", "_kernels"}


@pytest.mark.parametrize("part", sorted(DEPTH.keys() - LEAVES | {"_update"}))
def test_the_core_needs_only_torch(part):
    optional = {"triton"} if part in ("_kernels", "_backends") else set()
    assert libraries_used_by(part) <= {"torch"} | optional


def test_importing_loads_no_library_but_torch():
    code = (
        "import sys, torch; before = set(sys.modules)\n"
        "import policyhead.train, policyhead._cli\n"
        "from policyhead.compat import fla, liger, open_instruct, rl_kernel\n"
        "print(*sys.modules.keys() - before)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = done.stdout.split()
    others = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert others - {"torch", "filelock"} == {"policyhead"}  # torch requires filelock
    assert "torch._dynamo" not in loaded


def test_no_module_is_in_an_import_cycle():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        names = set(imported_by(str(file.relative_to(PACKAGE).with_suffix(""))))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & files.keys()
    assert "policyhead._head.plan" in graph["policyhead._head.execute"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError
