"""The package's modules import each other without a cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "python"


def import_graph(root):
    """Counts every import: in a function, under TYPE_CHECKING, in a stub, or by its name."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ["*.py", "*.pyi"]
        for path in root.rglob(pattern)
    }

    def imported(node):
        if isinstance(node, ast.Import):
            return [each.name for each in node.names]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use an absolute import"
            names = [f"{node.module}.{each.name}" for each in node.names]
            return [name if name in paths else node.module for name in names]
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import", "import_module")
        ):
            return [each.value for each in node.args if isinstance(each, ast.Constant)]
        return []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_text())) for name in imported(node)}
        & paths.keys()
        for module, path in paths.items()
    }


def test_no_module_imports_itself_through_others():
    graph = import_graph(SOURCES)
    assert "rankwire._native" in graph["rankwire._process_state"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_extension_imports_no_module_by_a_fixed_name():
    sources = list(SOURCES.glob("native/*.c"))
    assert sources
    assert [each.name for each in sources if "PyImport_ImportModule" in each.read_text()] == []


@pytest.mark.parametrize(
    "hidden",
    [
        "def f():\n    import p.a",
        "if TYPE_CHECKING:\n    from p.a import Name",
        "from p import a",
        "importlib.import_module('p.a')",
    ],
)
def test_a_hidden_cycle_is_found(tmp_path, hidden):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p import b")
    (tmp_path / "p/b.py").write_text(hidden)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
