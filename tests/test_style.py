"""Two rules of the source that no linter checks."""

import ast
import collections
from pathlib import Path

import jax.numpy as jnp
import pytest

import gru_research
from gru_research.recurrence.preparation import without_padding


def test_stated_shapes_are_enforced():
    inputs = jnp.ones((5, 2, 3))
    assert without_padding(inputs, jnp.ones((5, 2, 1), bool)).shape == inputs.shape
    # Both would broadcast.
    for mask in (jnp.ones((5, 1, 1), bool), jnp.ones((5, 2, 1))):
        with pytest.raises(AssertionError, match="without_padding: mask"):
            without_padding(inputs, mask)


def test_no_two_public_types_have_one_name():
    root, places = Path(gru_research.__file__).parent, collections.defaultdict(list)
    for path in root.rglob("*.py"):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            names = [statement.name] if isinstance(statement, ast.ClassDef) else []
            names += [target.id for target in getattr(statement, "targets", ()) if isinstance(target, ast.Name)]
            for name in (name for name in names if name[0].isupper() and not name.isupper()):
                places[name].append(path.relative_to(root).as_posix())
    # Each kernel has a grid of its own.
    assert [name for name, paths in places.items() if len(paths) > 1] == ["Grid"]
