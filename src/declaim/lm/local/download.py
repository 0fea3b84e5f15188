"""Resolve a model name to a local GGUF file. After the first resolution, a name needs no network access."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from declaim.core.atomic_write import replace_atomically, write_atomically
from declaim.core.errors import DeclaimError, LMAuthError, LMTransportError, LMUnsupportedModelError
from declaim.core.optional_dependencies import require_extra

CACHE_VERSION = 1  # increment when the output of the conversion changes
DEFAULT_QUANTIZATION = "Q8_0"  # of a conversion
PREFERRED_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_MAX_SOCKET_TIMEOUT_SECONDS = 2_000_000  # poll() takes its timeout in milliseconds, as a signed 32-bit integer

_HUB_NAME_PATTERN = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<filename>.+\.gguf)|:(?P<quantization>[\w.-]+))?", re.I
)
# Importance matrices and draft models for speculative decoding, as llama.cpp identifies them.
_AUXILIARY_FILE_PATTERN = re.compile(r"imatrix|mtp-|eagle3-|dflash-|dspark-")
_SHARD_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

_QUANTIZATION_SUFFIX_PATTERN = re.compile(r":(\w[\w.-]*)$")

type _FileFetcher = Callable[[str], Path]
type _Converter = Callable[[str, _FileFetcher, Path], Path]


def resolve_gguf_path(name: str, *, is_embedding_model: bool = False) -> Path:
    """Return the GGUF file of a model, downloading and converting it if necessary.

    Args:
        name: The model name, without the `local/` prefix: a file, a directory or a Hugging Face repository.
        is_embedding_model: Whether safetensors are converted as an embedding model instead of a chat model.
    """
    convert_model = _convert_embedding_model if is_embedding_model else _convert_to_cache
    cache_namespace = "embedding:" if is_embedding_model else ""
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return path
    if directory := _find_model_directory(name):
        file_stats = sorted((file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in directory.iterdir())
        entry = _get_cache_entry(path.name, f"{cache_namespace}{path}{file_stats}")
        return _get_or_create_model(entry, lambda: convert_model(name, directory.joinpath, entry))
    match = _HUB_NAME_PATTERN.fullmatch(name)
    if match is None or (name.lower().endswith(".gguf") and (not match["filename"] or path.parent.is_dir())):
        raise LMUnsupportedModelError(
            f"There is no model file at {path}. After 'local/', expected a .gguf path (if absolute: "
            "'local//models/a.gguf'), or a Hugging Face OWNER/REPO, OWNER/REPO:QUANTIZATION or OWNER/REPO/FILE.gguf."
        )
    entry = _get_cache_entry(name, cache_namespace + name)
    return _get_or_create_model(entry, lambda: _download_model(match, entry, convert_model))


def resolve_safetensors_directory(name: str) -> Path:
    """Return a directory with the original weights of a convertible chat model, downloading them if necessary.

    Args:
        name: The model name, without the `local/` prefix: a directory or a Hugging Face repository.
    """
    from declaim.lm.local.convert import fetch_model_files

    _validate_quantization(name)
    if directory := _find_model_directory(name):
        return fetch_model_files(name, directory.joinpath)
    match = _HUB_NAME_PATTERN.fullmatch(name)
    if match and not name.lower().endswith(".gguf"):
        filenames, fetch_file = _open_repository(match["repo"])
        if any(filename.endswith(".safetensors") for filename in filenames):
            return fetch_model_files(name, fetch_file)
    raise LMUnsupportedModelError(
        f"local/{name} has no safetensors weights, and a GGUF file cannot be trained. Expected a model directory or "
        "a Hugging Face repository, such as local/HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def split_quantization(name: str) -> tuple[str, str]:
    """Return `name` without its `:QUANTIZATION` suffix, and the quantization of its conversion, in upper case."""
    match = _QUANTIZATION_SUFFIX_PATTERN.search(name)
    if match is None or Path(name).expanduser().is_dir():
        return name, DEFAULT_QUANTIZATION
    return name[: match.start()], match[1].upper()


def _validate_quantization(name: str) -> None:
    from declaim.lm.local.convert import QUANTIZATIONS

    source, quantization = split_quantization(name)
    if quantization not in QUANTIZATIONS:
        raise LMUnsupportedModelError(
            f"{source} has no GGUF files for {quantization}, and safetensors are converted only to "
            f"{' or '.join(QUANTIZATIONS)}."
        )


def _find_model_directory(name: str) -> Path | None:
    directory = Path(split_quantization(name)[0]).expanduser().absolute()
    return directory if (directory / "config.json").is_file() else None


def _get_cache_entry(label: str, identity: str) -> Path:
    """Return the directory that holds a converted model, or the path of a file in the Hugging Face cache."""
    slug = re.sub(r"[^\w.-]+", "--", label)[-80:]
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return user_cache_path("declaim") / "models" / f"v{CACHE_VERSION}" / f"{slug}-{digest}"


def _find_cached_model(entry: Path) -> Path | None:
    location_file = entry / "location"
    if not location_file.is_file():
        return next(entry.glob("*.gguf"), None)
    path = Path(location_file.read_text("utf-8"))
    return path if path.is_file() else None


def _get_or_create_model(entry: Path, create_model: Callable[[], Path]) -> Path:
    if path := _find_cached_model(entry):
        return path
    with require_extra("local", "The embedded model"):
        from filelock import FileLock
    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):
        for partial_file in entry.glob(".*.part"):  # left by a process that was killed
            partial_file.unlink()
        return _find_cached_model(entry) or create_model()


def _convert_to_cache(name: str, fetch_file: _FileFetcher, entry: Path) -> Path:
    from declaim.lm.local.convert import convert_to_gguf, fetch_model_files

    _validate_quantization(name)
    source, quantization = split_quantization(name)
    model_directory = fetch_model_files(source, fetch_file)
    output_path = entry / f"{quantization.lower()}.gguf"
    with replace_atomically(output_path) as temporary_path:
        convert_to_gguf(source, model_directory, temporary_path, quantization)
    return output_path


def _convert_embedding_model(name: str, fetch_file: _FileFetcher, entry: Path) -> Path:
    from declaim.lm.local.convert_bert import convert_bert_model

    source, quantization = split_quantization(name)
    if source != name:
        raise LMUnsupportedModelError(f"{source} has no GGUF files for {quantization}. Use local/{source}.")
    output_path = entry / "q8_0.gguf"
    convert_bert_model(name, fetch_file, output_path)
    return output_path


def _open_repository(repo: str) -> tuple[list[str], _FileFetcher]:
    """Return the filenames of the latest revision of `repo`, and a function that downloads one of them."""
    with require_extra("local", "The embedded model"):
        from huggingface_hub import hf_hub_download, model_info

    def fetch_file(requested_filename: str) -> Path:
        if requested_filename not in filenames:
            raise FileNotFoundError(f"{repo} has no {requested_filename}")
        with _translate_hub_errors(repo):
            return Path(hf_hub_download(repo, requested_filename, revision=info.sha))

    _clamp_hub_timeouts()
    with _translate_hub_errors(repo):
        info = model_info(repo)
    filenames = sorted(sibling.rfilename for sibling in info.siblings or ())
    return filenames, fetch_file


def _download_model(name_match: re.Match[str], entry: Path, convert_model: _Converter) -> Path:
    repo, filename, quantization = name_match.group("repo", "filename", "quantization")
    filenames, fetch_file = _open_repository(repo)
    gguf_filenames = [name for name in filenames if name.endswith(".gguf") and "mmproj" not in name.lower()]
    if not filename:
        # If every file matches, the marker is part of the model's name.
        gguf_filenames = _exclude_auxiliary_files(gguf_filenames) or gguf_filenames
    if not (gguf_filenames or filename):
        return convert_model(name_match.string, fetch_file, entry)
    shard_paths = [fetch_file(shard) for shard in _select_build(repo, gguf_filenames, filename, quantization)]
    write_atomically(entry / "location", str(shard_paths[0].absolute()).encode())
    return shard_paths[0]


def _exclude_auxiliary_files(filenames: list[str]) -> list[str]:
    return [filename for filename in filenames if not _AUXILIARY_FILE_PATTERN.search(filename.rpartition("/")[2])]


def _clamp_hub_timeouts() -> None:
    """Limit huggingface_hub's timeouts to values that a socket accepts; larger ones fail every new connection.

    The library reads both from environment variables, which take precedence over its function arguments.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_SOCKET_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_SOCKET_TIMEOUT_SECONDS)


def _select_build(repo: str, gguf_filenames: list[str], filename: str | None, quantization: str | None) -> list[str]:
    """Return the filenames of the requested build. A large build consists of several shards."""
    shards_by_build: dict[str, list[str]] = {}
    for shard in gguf_filenames:
        shards_by_build.setdefault(_SHARD_SUFFIX_PATTERN.sub("", shard), []).append(shard)

    def find_builds(tag: str) -> list[str]:
        return [build for build in shards_by_build if re.search(rf"(^|[-._/]){re.escape(tag)}\.gguf$", build, re.I)]

    if filename:
        matches = [build for build in shards_by_build if build == _SHARD_SUFFIX_PATTERN.sub("", filename)]
    elif quantization:
        matches = find_builds(quantization)
    else:
        matches = next(filter(None, map(find_builds, PREFERRED_QUANTIZATIONS)), list(shards_by_build))
    if len(matches) != 1:
        requested = filename or quantization or "the default quantization"
        raise LMUnsupportedModelError(
            f"{repo} has {len(matches) or 'no'} GGUF files for {requested}. "
            f"Select one with local/{repo}/FILE. Available files: {', '.join(shards_by_build) or 'none'}."
        )
    return shards_by_build[matches[0]]


@contextmanager
def _translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub does not wrap the errors of its HTTP library
        raise _map_hub_error(repo, error) from error


def _map_hub_error(repo: str, error: Exception) -> DeclaimError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return LMAuthError(f"{repo} is gated. Accept its terms on Hugging Face, then set HF_TOKEN.")
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        return LMUnsupportedModelError(
            f"{repo} is neither a local path nor an accessible Hugging Face repository. "
            "Check the spelling, and set HF_TOKEN if the repository is private."
        )
    return LMTransportError(f"{repo} is not cached yet, and the download failed: {error}")
