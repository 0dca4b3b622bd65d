"""Writes safetensors. What was there stays whole until one rename puts the new in its place."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ..._files import replacing, write_text
from .._problems import Problems
from .safetensors_reader import read_index
from .store import library

INDEX_SUFFIX = ".safetensors.index.json"

PART_NAME = re.compile(r"-\d+-of-\d+\.safetensors$")

Arrays = Mapping[str, np.ndarray]


def indexed_files(folder: Path) -> set[str]:
    indexes = folder.glob(f"*{INDEX_SUFFIX}")
    return {name for index in indexes for name in read_index(index, Problems())}


def write_file(path: Path, arrays: Arrays, metadata: Mapping[str, str]) -> None:
    safetensors = library("safetensors")
    with replacing(path) as scratch:
        # The library makes files that only their owner may read.
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            library("safetensors.numpy").save_file(dict(arrays), scratch, dict(metadata) or None)
        except safetensors.SafetensorError as error:
            raise OSError(None, f"{error}. What was there is unchanged") from None
        scratch.chmod(mode)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())


def write_indexed(
    path: Path, files: Iterable[Arrays], count: int, metadata: Mapping[str, str]
) -> None:
    """The new files take names that are free, and the old ones go if no index needs them."""
    earlier = read_index(path, Problems()) if path.exists() else {}
    stem = path.name.removesuffix(INDEX_SUFFIX)
    names = [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    if any((path.parent / name).exists() for name in names):
        tag = secrets.token_hex(4)
        names = [f"{stem}-{tag}{name.removeprefix(stem)}" for name in names]
    weight_map, total = dict[str, str](), 0
    try:
        for name, arrays in zip(names, files):
            write_file(path.parent / name, arrays, metadata)
            weight_map |= dict.fromkeys(arrays, name)
            total += sum(array.nbytes for array in arrays.values())
        write_text(
            path,
            json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2),
        )
    except Exception:
        for name in names:
            (path.parent / name).unlink(missing_ok=True)
        raise
    needed = indexed_files(path.parent)
    for name in (name for name in earlier if PART_NAME.search(name) and name not in needed):
        (path.parent / name).unlink(missing_ok=True)
