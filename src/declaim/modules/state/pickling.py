"""Save and load a whole program, including its code. Loading runs that code."""

import io
import pickle
from pathlib import Path
from typing import Any

from declaim.core.atomic_write import StrPath, write_atomically
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.optional_dependencies import require_extra

FILE_NAME = "program.pkl"
_FORMAT_NAME = b"declaim.program.pickle"
_VERSION = b"2"


def save_with_code(program: object, path: StrPath) -> None:
    """Pickle `program` into the directory `path`."""
    with require_extra("pickle", "save_program=True"):
        from declaim.modules.state.pickle_format import ProgramPickler
    directory = Path(path)
    if directory.is_file() or directory.suffix in (".json", ".pkl"):
        raise ConfigurationError(f"With save_program=True, path must be a directory, but {directory} names a file.")
    buffer = io.BytesIO()
    buffer.write(b"%b %b\n" % (_FORMAT_NAME, _VERSION))
    try:
        ProgramPickler(buffer).dump(program)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise DataError(f"{type(program).__name__} holds an object that cannot be pickled: {error}") from error
    write_atomically(directory / FILE_NAME, buffer.getvalue())


def load(path: StrPath, *, allow_pickle: bool = False) -> Any:
    """Load a program that was saved with `save_program=True`.

    Args:
        path: The directory that `save` wrote.
        allow_pickle: Must be True, to confirm that you trust the directory. Loading runs the code in it.

    Raises:
        DataError: The file is missing, corrupt or of a newer format, or it refers to code that cannot be imported.
    """
    file_path = Path(path) / FILE_NAME
    if not file_path.is_file():
        raise DataError(
            f"{path} has no {FILE_NAME}. To load saved state, build the program and call program.load(path)."
        )
    if not allow_pickle:
        raise ConfigurationError(f"Loading {path} runs the code in it. If you trust it, pass allow_pickle=True.")
    with require_extra("pickle", "Loading a saved program"):
        from declaim.modules.state.pickle_format import ProgramUnpickler
        from declaim.modules.state.pickle_migration import Version1Unpickler
    unpickler_classes = {b"1": Version1Unpickler, _VERSION: ProgramUnpickler}
    with file_path.open("rb") as file:
        format_name, _, version = file.readline(100).strip().partition(b" ")
        if format_name != _FORMAT_NAME or version not in unpickler_classes:
            raise DataError(f"{file_path} was not written by this version of declaim or an earlier one.")
        try:
            return unpickler_classes[version](file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise DataError(f"{file_path} is corrupt: {error}.") from error
        except (ImportError, AttributeError) as error:
            raise DataError(
                f"{file_path} refers to code that cannot be imported: {error}. "
                "Code from an importable module is saved by name, so that module must be on sys.path."
            ) from error
