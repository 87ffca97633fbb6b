"""The specs in force: the built-in ones, under those of a folder."""

import functools
import os
from pathlib import Path

from . import _native

Folder = str | os.PathLike[str]


def load(folder: Folder | None) -> _native.Specs:
    """Gives the same object until a file in `folder` changes, so that an edit needs no new interpreter."""
    if folder is None:
        return _load(None, ())
    path = Path(folder).absolute()
    files = sorted(it for it in path.rglob("*") if it.suffix in (".toml", ".tera") and it.is_file())
    return _load(path, tuple((it, it.read_bytes()) for it in files))


@functools.lru_cache(maxsize=16)
def _load(folder: Path | None, _contents: tuple[tuple[Path, bytes], ...]) -> _native.Specs:
    return _native.Specs(folder)


def row_bytes(format: _native.Format, values: int) -> int:
    if values % format.block_values:
        raise ValueError(
            f"{format.name} comes in blocks of {format.block_values} values, so it cannot hold rows of {values}; "
            "pad them, or choose a format with smaller blocks"
        )
    return values // format.block_values * format.block_bytes


def row_values(format: _native.Format, size: int) -> int:
    if size % format.block_bytes:
        raise ValueError(
            f"{format.name} comes in blocks of {format.block_bytes} bytes, so rows of {size} bytes are not "
            "whole blocks; check the format's name and the shape"
        )
    return size // format.block_bytes * format.block_values
