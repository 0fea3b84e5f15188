"""`Embedder`: one interface to hosted, local and user-defined embedding models."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self

from declaim.core.errors import ConfigurationError, DataError, InputError
from declaim.core.messages import JsonObject
from declaim.core.validation import require_int
from declaim.embeddings.vectors import Vectors, concatenate_vectors, create_empty_matrix, validate_vectors
from declaim.lm.options import validate_options
from declaim.runtime.sync_bridge import call_user_function, run_sync

type EmbeddingFunction = Callable[[list[str]], object]  # returns one vector per text, as lists or an array
type EmbedderLike = Embedder | str | EmbeddingFunction

LOCAL_PREFIX = "local/"
FUNCTION_BATCH_SIZE = 256
_REFERENCE_TYPES = {"model": str, "api_base": str, "options": dict}


class _Backend(Protocol):
    async def embed_texts(self, texts: list[str]) -> Vectors: ...


class FunctionBackend:
    """Embed texts with a user's function, sync or async.

    Args:
        function: Maps a list of texts to one vector each.
        batch_size: The maximum number of texts in one call.
    """

    def __init__(self, function: EmbeddingFunction, batch_size: int) -> None:
        self._function = function
        self._batch_size = batch_size

    async def embed_texts(self, texts: list[str]) -> Vectors:
        """Return one vector for each of `texts`."""
        batches = []
        for start in range(0, len(texts), self._batch_size):
            batch = texts[start : start + self._batch_size]
            text_count = len(batch)
            batches.append(validate_vectors(await call_user_function(self._function, batch), text_count))
        return concatenate_vectors(batches)


class Embedder:
    """Convert texts to vectors. Nothing is loaded, and no API key is required, until the first call.

    Args:
        model: "local/sentence-transformers/all-MiniLM-L6-v2" or another local model, a hosted model such as
            "openai/text-embedding-3-small", or a function that maps a list of texts to one vector each.
        batch_size: The maximum number of texts in one request or function call. A provider's limits always apply.
        **options: For a hosted model only: `dimensions`, other fields of the request body, and the connection, retry,
            rate limit, cache and price arguments of `LM`.
    """

    def __init__(self, model: str | EmbeddingFunction, *, batch_size: int | None = None, **options: Any) -> None:
        if batch_size is not None:
            require_int("batch_size", batch_size)
        self.model = model
        self._backend: _Backend
        self._reference: JsonObject
        if callable(model):
            _reject_options(options)
            self._backend = FunctionBackend(model, batch_size or FUNCTION_BATCH_SIZE)
            self._reference = {"function": getattr(model, "__name__", type(model).__name__)}
        elif not isinstance(model, str):
            raise ConfigurationError(f"model must be a str such as 'provider/name', or a function, got {model!r}.")
        elif model.startswith(LOCAL_PREFIX):
            from declaim.embeddings.local import LocalBackend

            _reject_options(options)
            self._backend = LocalBackend(model.removeprefix(LOCAL_PREFIX))
            self._reference = {"model": model}
        else:
            from declaim.embeddings.hosted import HostedBackend

            self._backend = HostedBackend(model, batch_size, options)
            self._reference = self._backend.dump_reference()

    def __call__(self, texts: str | Iterable[str]) -> Vectors:
        """Return a float32 array with one row for each text, or a 1-D array for a single str.

        Args:
            texts: The text or texts. A text that is too long for the model raises an error, and is never truncated.
        """
        return run_sync(self.acall(texts))

    async def acall(self, texts: str | Iterable[str]) -> Vectors:
        """Embed texts asynchronously. The result is that of a synchronous call.

        Args:
            texts: The text or texts.
        """
        if isinstance(texts, str):
            vector: Vectors = (await self.embed_texts([texts]))[0]
            return vector
        return await self.embed_texts(validate_texts("texts", texts))

    async def embed_texts(self, texts: list[str]) -> Vectors:
        """Return a matrix with one row for each text. This coroutine also runs without an event loop.

        Args:
            texts: The texts. Duplicates are embedded once. An empty list gives the shape (0, 0).
        """
        if not texts:
            return create_empty_matrix()
        row_by_text = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        vectors = await self._backend.embed_texts(list(row_by_text))
        if len(row_by_text) == len(texts):
            return vectors
        return vectors[[row_by_text[text] for text in texts]]

    def dump_reference(self) -> JsonObject:
        """Return JSON data that identifies the model, without credentials. A function is recorded only by name."""
        return dict(self._reference)

    def matches_reference(self, reference: JsonObject) -> bool:
        """Return whether this embedder produces the vectors of a saved one. Any embedder may replace a function.

        Args:
            reference: The result of `dump_reference`. Its host is ignored, since any host may serve the same model.
        """
        if "function" in reference:
            return True
        return all(reference.get(name) == self._reference.get(name) for name in ("model", "options"))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # an embedder is immutable

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._reference.items())
        return f"Embedder({arguments})"


def _reject_options(options: Mapping[str, object]) -> None:
    # The cache holds requests, and these embedders send none.
    if unsupported := options.keys() - {"cache", "caching"}:
        raise ConfigurationError(f"{min(unsupported)!r} applies only to a hosted embedding model. Remove the argument.")


def validate_texts(name: str, texts: object) -> list[str]:
    """Return the iterable `texts` as a list, or raise an `InputError` that names the parameter `name`."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a list of str, got {type(texts).__name__}.")
    text_list = list(texts)
    for index, text in enumerate(text_list):
        if not isinstance(text, str):
            raise InputError(f"{name}[{index}] must be a str, got {type(text).__name__}.")
    return text_list


def coerce_embedder(embedder: EmbedderLike) -> Embedder:
    """Return `embedder` as an `Embedder`, given one, a model name or a function."""
    return embedder if isinstance(embedder, Embedder) else Embedder(embedder)


def load_embedder_reference(data: object, *, current: Embedder | None = None, allow_remote: bool = False) -> Embedder:
    """Return the embedder that a file names. A file alone never causes text to be sent to a host.

    Args:
        data: The result of `Embedder.dump_reference`, or a model name.
        current: An embedder that the user's code supplied. It is returned, with its credentials, if `data` names the
            same model or a function.
        allow_remote: Whether a hosted model may be created from `data` alone, as with `load(load_lm=True)`.
    """
    reference = _parse_reference(data)
    if current is not None and current.matches_reference(reference):
        return current
    if "function" in reference:
        raise DataError(
            f"The embedder is the function {reference['function']!r}, which is not saved. Pass it when loading."
        )
    if not (allow_remote or reference["model"].startswith(LOCAL_PREFIX)):
        raise DataError(
            f"The saved embedder {reference['model']!r} would send text to a host that the file chooses. Pass an "
            "Embedder for that model when loading. A trusted state file also loads with load_lm=True."
        )
    try:
        options = validate_options(reference.pop("options", {}))  # rejects connection arguments
        return Embedder(**reference, **options)
    except (ConfigurationError, TypeError) as error:
        raise DataError(f"The saved embedder is invalid: {error}") from None


def _parse_reference(data: object) -> JsonObject:
    if isinstance(data, str):
        return {"model": data}
    if isinstance(data, Mapping):
        if data.keys() == {"function"}:
            return dict(data)
        if "model" in data and all(type(value) is _REFERENCE_TYPES.get(name) for name, value in data.items()):
            return dict(data)
    raise DataError(
        f"The saved embedder is corrupt: expected a str `model`, and optionally `api_base` and `options`, "
        f"got {data!r:.200}."
    )
