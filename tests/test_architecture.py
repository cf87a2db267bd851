"""The rules of docs/development.md that import-linter cannot check."""

import ast
from collections import Counter
from dataclasses import fields
from pathlib import Path

import occamgp
from occamgp.policy import Policy

ROOT = Path(occamgp.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")
}
# Other libraries' own: a named tuple's method, and three that have no public equivalent.
FOREIGN = {"_replace", "_version", "_interleaved", "_get_source"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_reads(tree):
    """Of names that belong to no class in the same file."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | FOREIGN
    imported = [
        each.name for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    ]
    read = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    return [name for name in (*imported, *read) if is_private(name) and name not in own]


def test_no_file_reads_anothers_private_names():
    assert private_reads(ast.parse("from a import _b\nc._d + self._e")) == ["_b", "_d"]
    assert {path: found for path, tree in TREES.items() if (found := private_reads(tree))} == {}


def test_no_class_name_is_defined_twice():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert len(counts) > 100 and [name for name, count in counts.items() if count > 1] == []


def test_every_part_of_the_policy_is_used():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {each.name for each in fields(Policy)} - read == set()
