"""Writes Orbax checkpoints. Orbax would delete the old one first, so this writes beside it."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from .orbax_reader import METADATA
from .store import library

_OWN_NAMES = re.compile(
    r"_[A-Z_]+|_sharding|_strings\.json|array_metadatas|commit_success\.txt|checkpoint"
    r"|d|manifest\.ocdbt|ocdbt\.process_\w+|descriptor|\.DS_Store"
)
_CHUNK_BYTES = 2**22
"""A chunk is read whole, so a smaller one lets another mesh read less."""


def set_aside(path: Path) -> Path:
    """Where the old checkpoint is, between the two renames that replace it."""
    return path.parent / f".{path.name}.previous"


def check_replaceable(path: Path) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / METADATA).exists():
        raise FileExistsError(
            f"{path} exists and is not an Orbax checkpoint, so it is left as it is. Save under a "
            "new name; for safetensors, one that ends in .safetensors."
        )
    if foreign := sorted(entry.name for entry in path.iterdir() if not _is_orbaxs(entry)):
        raise FileExistsError(
            f"Replacing {path} would delete {', '.join(foreign)}. Move that out, or save elsewhere."
        )


def _is_orbaxs(entry: Path) -> bool:
    is_array = any((entry / name).exists() for name in (".zarray", "zarr.json"))
    return is_array or bool(_OWN_NAMES.fullmatch(entry.name))


def write_orbax(
    path: Path, tree: Any, in_first_process: Callable[[Callable[[], None]], None]
) -> None:
    orbax, path = library("orbax.checkpoint"), path.resolve()
    scratch, old = path.with_name(f".{path.name}.saving"), set_aside(path)

    def clear() -> None:
        shutil.rmtree(scratch, ignore_errors=True)  # A killed save may have left it.
        scratch.mkdir(parents=True)

    def commit() -> None:
        if path.exists():
            _discard(old, scratch)
            path.rename(old)
        (scratch / "new").rename(path)
        _discard(old, scratch)
        scratch.rmdir()

    in_first_process(clear)
    options = jax.tree.map(lambda _: orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    try:
        with orbax.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(scratch / "new", args=orbax.args.PyTreeSave(tree, save_args=options))
    except Exception as error:
        shutil.rmtree(scratch, ignore_errors=True)
        cause = str(error).partition(" [source")[0]
        raise OSError(f"{path} could not be written, and is unchanged: {cause}") from error
    in_first_process(commit)


def _discard(folder: Path, scratch: Path) -> None:
    """It is moved first, so that half of it is never taken for a checkpoint."""
    if folder.exists():
        shutil.rmtree(folder.rename(scratch / "old"))
