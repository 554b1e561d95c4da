"""Imports point down only, so there are no cycles."""

import ast
from graphlib import TopologicalSorter

from builders import ROOT

# From the bottom up. Packages on one line do not import each other.
LAYERS = [
    "errors worker_process",
    "config",
    "kernels",
    "mdp spaces",
    "types",
    "agents envs logs",
    "storage",
    "inference",
    "evaluation",
    "offline",
    "training",
    "reporting",
    "api",
    "sweeps",
    "experiments",
    "cli",
    "__main__",
]
LEVELS = {package: level for level, names in enumerate(LAYERS) for package in names.split()}


def read_import_graph():
    graph = {}
    for path in (ROOT / "qtorch").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT / "qtorch").with_suffix("").parts).removesuffix(".__init__")
        graph[name] = {
            f"{node.module}.{alias.name}".removeprefix("qtorch.")
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("qtorch")
            for alias in node.names
        }
    del graph["__init__"]
    return {
        name: {target if target in graph else target.rpartition(".")[0] for target in targets}
        for name, targets in graph.items()
    }


def test_imports_point_down_with_no_cycles():
    graph = read_import_graph()
    assert len(list(TopologicalSorter(graph).static_order())) > 50
    edges = {
        (name.split(".")[0], target.split(".")[0]) for name, targets in graph.items() for target in targets
    }
    assert [(a, b) for a, b in edges if a != b and LEVELS[a] <= LEVELS[b]] == []


def test_agents_and_the_step_loop_do_not_import_the_solver_or_the_environments():
    for name, targets in read_import_graph().items():
        if name.startswith("agents") or name == "training.collector":
            assert not [target for target in targets if target.startswith(("mdp", "envs"))], name


def test_the_package_root_has_at_most_five_modules():
    assert len(list((ROOT / "qtorch").glob("[a-z]*.py"))) <= 5
