"""Fits on disk: a NumPy .npz archive of plain arrays and one JSON document, with no pickle."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace

import numpy as np

from sdpmean._typing import Array
from sdpmean.results._storage.codec import decode, encode
from sdpmean.results._storage.migration import read_format_1, read_format_2
from sdpmean.results._storage.schema import VERSION

_READERS = {1: read_format_1, 2: read_format_2, VERSION: decode}


def save(fit: SimpleNamespace, path: str | os.PathLike[str]) -> None:
    """Write to a temporary file beside the target, and rename it once it is whole."""
    arrays: dict[str, Array] = {}
    try:
        document = {"format": "sdpmean", "version": VERSION, "fit": encode(fit, "fit", arrays)}
    except TypeError as error:
        raise TypeError(f"this fit could not be loaded, so it is not saved: {error}") from error
    arrays["document"] = np.frombuffer(json.dumps(document).encode(), np.uint8)
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the directory does not exist")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> SimpleNamespace:
    """Return the attributes of the fit in a file of any released format."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                document = json.loads(archive["document"].tobytes())
                version = document["version"]
                if version <= VERSION:
                    fit = _READERS[version](document["fit"], dict(archive))
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TokenError),
            *(ValueError, LookupError, TypeError, AttributeError),
        ) as error:
            raise ValueError(
                f"{path} is damaged, or is not a saved sdpmean fit: {error}"
            ) from error
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {VERSION} that this "
            "release reads: upgrade sdpmean"
        )
    if not isinstance(fit, SimpleNamespace):
        raise ValueError(f"{path} is damaged: it holds no fit")
    return fit
