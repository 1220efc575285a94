"""The source keeps to its layers, and the guards that say so can fail."""

import ast

import pytest

from tests.support import layers

SOURCES = [
    path
    for top in ("src/shardwright", "builders", "pipelines")
    for path in (layers.ROOT / top).rglob("*.py")
]


def nodes(*kinds):
    """Yields each statement of these kinds in the source, with its file."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, kinds):
                yield path.relative_to(layers.ROOT).as_posix(), node


def test_the_contracts_hold(tmp_path):
    done = layers.lint(layers.lay_out(tmp_path).parent)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        ("storage/local.py", "formats.index"),
        ("readers/shard.py", "sources.base"),
        ("runners/runner.py", "writer.shard"),
        ("builders/table.py", "pipelines.verify"),
        ("pipelines/build.py", "pipelines.throughput"),
        ("pipelines/verify.py", "pipelines.cli.report"),
        ("writer/workspace.py", "writer.commit"),
    ],
)
def test_an_upward_import_or_a_cycle_breaks_a_contract(module, imported, tmp_path):
    with open(layers.lay_out(tmp_path) / module, "a") as file:
        file.write(f"def late():\n    import shardwright.{imported}\n")
    done = layers.lint(tmp_path)
    assert done.returncode == 1
    assert "BROKEN" in done.stdout


def test_no_module_imports_a_private_name_of_another():
    """ruff's SLF001 checks private attributes."""
    found = [
        (path, alias.name)
        for path, node in nodes(ast.ImportFrom)
        if node.level or node.module.startswith("shardwright")
        for alias in node.names
        if alias.name.startswith("_") and not alias.name.endswith("__")
    ]
    assert found == []


def test_every_beam_transform_is_in_one_module():
    homes = {
        path
        for path, node in nodes(ast.ClassDef)
        if any(ast.unparse(base).endswith(("PTransform", "DoFn")) for base in node.bases)
    }
    assert homes == {"src/shardwright/engine/transforms.py"}


def test_the_librispeech_builder_uses_only_the_public_api():
    import shardwright

    tree = ast.parse((layers.ROOT / "builders/librispeech_flac.py").read_bytes())
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwright"):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "shardwright":
            used.add(ast.unparse(node))
    assert set() < used <= {f"shardwright.{name}" for name in shardwright.__all__}
