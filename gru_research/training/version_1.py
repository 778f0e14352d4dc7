"""Reads runs of format 1. Nothing is converted in place: a run that resumes writes its next files in today's format.

Format 1 differs in five ways. It knew a user's cell by its source text. Its SGD averaged the gradients where today's
sums them. Its checkpoints kept each of the optimiser's slots as an entry, where today's keep the whole state as one.
It read a corpus literally, by default from columns 1 and 2. And it trained on partitions without a correction.
"""

import ast
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gru_research.cells.definition import Cell

SOURCE_TEXT = "source text"  # Stands in a fingerprint for the libraries.

_COLUMNS = {"source_column": "1", "target_column": "2"}
_SPLITS = ("train_", "valid_", "test_")
_SLOTS = {"mu": "mu", "nu": "nu", "e_g": "e_g", "e_x": "e_x", "trace": "ema"}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `config.json` in format 2."""
    cell, optimizer, inherited = stored["fingerprints"]["cell"], stored["optimizer"], _inherited_by_translation(stored)
    if optimizer["name"] == "sgd":
        inherited |= {"optimizer.options.dampening": optimizer["momentum"]} if optimizer["momentum"] else {}
        inherited |= {} if optimizer["learning_rate"] else {"optimizer.learning_rate": 0.5}
    settings = {"model.cell": stored["model"]["cell"]}
    code = {"cell": {"program": cell, "libraries": SOURCE_TEXT, "settings": settings}} if cell else {}
    return stored | {
        "fingerprints": {"data": stored["fingerprints"]["data"], "code": code, "origin": ""},
        "metric": ["bleu", "max"] if stored["data"]["task"] == "translation" else ["loss", "min"],
        "idle": None,
        "inherited": inherited,
        "steps_per_epoch": 0,
    }


def _inherited_by_translation(stored: dict[str, Any]) -> dict[str, Any]:
    data, inherited = stored["data"], dict[str, Any]()
    if data["task"] != "translation":
        return inherited
    named = {key.partition("_")[2] for key, value in data.items() if value and key.startswith(_SPLITS)}
    if named:
        inherited["data.literal"] = True
    if "tsv" in named:
        inherited |= {f"data.{key}": default for key, default in _COLUMNS.items() if data[key] == default}
    if stored["output"]["kind"] == "partitioned":
        inherited["output.correct_partitions"] = False
    return inherited


def is_old_checkpoint(notes: dict[str, Any]) -> bool:
    """Whether a checkpoint with these notes is of format 1."""
    return "format_version" not in notes


def _slot_of(path: Any) -> tuple[str, str] | None:
    """For an array of a built-in optimiser's state, its entry and its name in an old checkpoint. None: a count."""
    slot = _SLOTS.get(getattr(path[-2], "name", ""))
    return (slot, path[-1].key) if slot else None


def old_entries(shapes: dict[str, Any]) -> dict[str, Any]:
    """What to read from an old checkpoint in order to get the entries `shapes`."""
    entries = {name: tree for name, tree in shapes.items() if name != "optimizer"}
    for path, x in jax.tree.leaves_with_path(shapes["optimizer"]):
        if slot := _slot_of(path):
            entries.setdefault(slot[0], {})[slot[1]] = x
    return entries


def migrate_checkpoint(old: dict[str, Any], notes: dict[str, Any], shapes: dict[str, Any]) -> tuple[Any, Any]:
    """The entries `shapes` and today's notes, from what `old_entries` asked for."""

    def leaf(path: Any, _: Any) -> Any:
        slot = _slot_of(path)
        return old[slot[0]][slot[1]] if slot else jnp.copy(old["counters"]["step"])

    entries = old | {"optimizer": jax.tree.map_with_path(leaf, shapes["optimizer"])}
    return entries, {name: value for name, value in notes.items() if name != "record"}


def source_hash(cell: Cell) -> str:
    """A hash of a cell's code, less comments, and of those helpers and constants that it names directly."""
    parts = (cell.function, cell.state, cell.edits.activations, cell.edits.clamps, cell.edits.cuts)
    starts = (cell.bias, cell.chrono_signs, cell.chrono_steps, cell.recurrent_init, cell.input_init)
    return hashlib.sha256("\n".join(_describe((parts, starts), set())).encode()).hexdigest()[:16]


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _describe(sorted(value.items(), key=lambda item: str(item[0])), seen)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, types.FunctionType) and id(value) not in seen:
        seen.add(id(value))
        # A library's code changes with its version, so only its name and arguments count.
        in_library = (value.__module__ or "").partition(".")[0] in ("jax", "flax", "numpy", "gru_research")
        used = inspect.getclosurevars(value)
        yield value.__name__ if in_library else _code(value)
        yield from _describe(dict(used.nonlocals) if in_library else {**used.globals, **used.nonlocals}, seen)
    elif callable(value):
        yield getattr(value, "__name__", "")


def _code(function: types.FunctionType) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        # Typed at a prompt, or a lambda in the middle of a statement.
        code = function.__code__
        return repr((code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return ast.unparse(tree)
