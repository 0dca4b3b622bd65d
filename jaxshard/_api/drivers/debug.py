"""Prints plans under `JAXSHARD_DEBUG`, and writes them to files under `JAXSHARD_DUMP_DIR`."""

import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}


class Debugger:
    """One is made for each signature that is planned, so the environment is read each time."""

    def __init__(self, function_name: str, is_quiet: bool = False) -> None:
        value = os.environ.get("JAXSHARD_DEBUG", "")
        if value.strip().lower() not in _SWITCH:
            raise ValueError(f"JAXSHARD_DEBUG={value!r} is not one of 1, true, 0 and false.")
        self._prints = _SWITCH[value.strip().lower()] and not is_quiet
        root = os.environ.get("JAXSHARD_DUMP_DIR")
        self._folder = _new_folder(Path(root), function_name) if root and not is_quiet else None

    @property
    def dumps(self) -> bool:
        return self._folder is not None

    @property
    def is_on(self) -> bool:
        return self._prints or self.dumps

    def dump(self, file_name: str, text: Callable[[], str]) -> None:
        if self._folder is not None:
            (self._folder / file_name).write_text(text(), encoding="utf-8")

    def show(self, file_name: str, text: Callable[[], str]) -> None:
        """Dumps `text`, and prints it too if `JAXSHARD_DEBUG` is set."""
        if self.is_on:
            content = text()
            self.dump(file_name, lambda: content)
            if self._prints:
                print(content, file=sys.stderr)


def _new_folder(root: Path, function_name: str) -> Path:
    name = re.sub(r"[^\w-]", "", function_name) or "function"
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"JAXSHARD_DUMP_DIR={root} cannot be made a folder: {error.strerror}."
        ) from None
    for number in itertools.count():
        try:
            (folder := root / f"{name}.{number}").mkdir()
        except FileExistsError:
            continue
        break
    return folder
