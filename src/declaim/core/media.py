"""Non-text input types: images, audio, files and conversation history.

This module makes no network request, and reads a file only for `from_path` or a `Path` object.
"""

import base64
import io
import mimetypes
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self
from urllib.parse import unquote_to_bytes, urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.config import JsonDict

from declaim.core.errors import InputError
from declaim.core.example import Example
from declaim.core.messages import MediaPart, current_attachments

# (offset, magic bytes, MIME type) of the formats that providers accept.
_MAGIC_NUMBERS = (
    (0, b"\x89PNG\r\n\x1a\n", "image/png"),
    (0, b"\xff\xd8\xff", "image/jpeg"),
    (0, (b"GIF87a", b"GIF89a"), "image/gif"),
    (8, b"WEBPVP8", "image/webp"),
    (8, (b"WAVEfmt ", b"WAVEJUNK", b"WAVEbext", b"WAVELIST"), "audio/wav"),
    (0, (b"ID3\x02", b"ID3\x03", b"ID3\x04", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2"), "audio/mpeg"),
    (0, b"OggS\x00", "audio/ogg"),
    (0, b"fLaC", "audio/flac"),
    (0, b"%PDF-", "application/pdf"),
)


def _add_media_kind(schema: JsonDict, model: type[Media | History]) -> None:
    schema["x-medium"] = model.kind  # prompts show the media kind instead of the model's fields


_CONFIG = ConfigDict(
    frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True, json_schema_extra=_add_media_kind
)


class Media(BaseModel):
    """Base class of media inputs. Contains either base64 `data` or a `url` that the provider fetches."""

    model_config = _CONFIG
    input_only: ClassVar[bool] = True
    kind: ClassVar[Literal["image", "audio", "file"]]
    _default_mime_type: ClassVar[str]  # for a URL without a recognised extension

    mime_type: str = ""
    data: str | None = None
    url: str | None = None
    filename: str | None = None

    def __init__(self, source: object = None, /, **fields: str | None) -> None:
        """Create a media value from `source`, or from explicit fields.

        Args:
            source: Bytes, a `Path`, a Pillow image, a URL or a data URI. For a path in a str, use `from_path`.
            **fields: `data`, `url`, `mime_type` or `filename`. They override the values derived from `source`.
        """
        super().__init__(**self._validate_fields(**self._load_source(source) | fields))

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], *, mime_type: str = "") -> Self:
        """Read a file immediately.

        Args:
            path: The path of the file.
            mime_type: The MIME type. By default it is detected from the content, then from the extension.
        """
        return cls(Path(path), mime_type=mime_type)

    from_file = from_path

    @classmethod
    def from_bytes(cls, content: bytes, *, mime_type: str = "", filename: str | None = None) -> Self:
        """Create a media value from raw bytes.

        Args:
            content: The content of the file.
            mime_type: The MIME type. By default, common formats are detected from `content`.
            filename: The file name. Its extension determines the MIME type of a format that is not detected.
        """
        return cls(bytes(content), mime_type=mime_type, filename=filename)

    @classmethod
    def from_url(cls, url: str, *, mime_type: str = "") -> Self:
        """Create a media value from a URL, without fetching it.

        Args:
            url: A data URI, or an http(s) URL that is passed to the provider unchanged.
            mime_type: The MIME type. By default it is detected from the data URI or from the URL's extension.
        """
        return cls(url=url, mime_type=mime_type)

    @classmethod
    def _load_source(cls, source: object) -> dict[str, str | None]:
        if source is None:
            return {}
        if isinstance(source, str):
            return {"url": source}
        if isinstance(source, bytes | bytearray):
            return {"data": base64.b64encode(source).decode()}
        if isinstance(source, os.PathLike):
            path = Path(source).expanduser()
            try:
                return cls._load_source(path.read_bytes()) | {"filename": path.name}
            except OSError as error:
                raise InputError(f"The {cls.kind} {str(path)!r} cannot be read: {error.strerror}.") from error
        if hasattr(source, "getbands"):
            return cls._load_source(_encode_pil(source))
        raise InputError(f"{cls.__name__}() takes bytes, a Path or a URL, got {type(source).__name__}.")

    @classmethod
    def _validate_fields(
        cls, /, mime_type: Any = "", data: Any = None, url: Any = None, filename: Any = None, **unknown: Any
    ) -> dict[str, str | None]:
        name = cls.__name__
        declared_type = ""
        all_strings = all(isinstance(value, str | None) for value in (mime_type, data, url, filename))
        if unknown or not all_strings or (data is None) == (url is None):
            raise InputError(f"{name} requires either base64 `data` or a `url`, as a str. See {name}.from_path().")
        if url is not None and url.startswith("data:"):
            header, _, data = url.removeprefix("data:").partition(",")
            if not header.endswith(";base64"):
                data = base64.b64encode(unquote_to_bytes(data)).decode()
            declared_type = header.partition(";")[0]
            url = None
        if url is None:
            data = "".join(data.split())  # many base64 encoders insert line breaks
            # Data URIs often declare JPEG for any content, and providers reject a mismatch, so detection comes first.
            detected_type = _detect_mime_type(data, name)
            mime_type = mime_type or detected_type or declared_type or _guess_mime_type(filename or "")
        elif url.lower().startswith(("http://", "https://")):
            mime_type = mime_type or _guess_mime_type(urlsplit(url).path, cls.kind) or cls._default_mime_type
        else:
            raise InputError(f"{url[:80]!r} is not an http(s) URL or a data URI. To read a file: {name}.from_path().")
        if not mime_type:
            raise InputError(f"The format of this {cls.kind} is not recognised. Pass mime_type=.")
        if cls.kind != "file" and not mime_type.startswith(f"{cls.kind}/"):
            raise InputError(f"{name} does not accept {mime_type}. Use File, or pass the correct mime_type=.")
        return {"mime_type": mime_type, "data": data, "url": url, "filename": filename}

    @model_validator(mode="before")
    @classmethod
    def _reject_plain_string(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if value.startswith("data:"):
            return cls._validate_fields(url=value)
        raise ValueError(f"a string is never opened or fetched; use {cls.__name__}.from_path() or .from_url()")

    @model_serializer(mode="wrap")
    def _serialize_media(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]  # a return type would replace the schema
        collected = current_attachments.get()
        if collected is None:
            return {name: value for name, value in handler(self).items() if value is not None}
        # Keyed by identity, because pydantic may serialize a member of a union twice.
        tag, _ = collected.setdefault(id(self), (f"<{self.kind} {len(collected) + 1}>", self.as_part()))
        return tag

    def as_part(self) -> MediaPart:
        """Convert this value to a content part of a `Message`."""
        part: MediaPart = {"type": self.kind, "mime_type": self.mime_type}
        if self.url is not None:
            part["url"] = self.url
        else:
            part["data"] = self.data or ""
        if self.filename and self.kind == "file":
            part["filename"] = self.filename
        return part

    def __repr_args__(self) -> list[tuple[str | None, object]]:
        size = None if self.data is None else len(self.data) * 3 // 4 - self.data[-2:].count("=")
        attributes = {"mime_type": self.mime_type, "url": self.url, "filename": self.filename, "size": size}
        return [(name, value) for name, value in attributes.items() if value is not None]


def _detect_mime_type(data: str, name: str) -> str:
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise InputError(f"The data of this {name} is not base64. For raw bytes, use {name}.from_bytes().") from None
    if not content:
        raise InputError(f"This {name} is empty.")
    for offset, magic, mime_type in _MAGIC_NUMBERS:
        if content.startswith(magic, offset):
            return mime_type
    return ""


def _guess_mime_type(path: str, kind: str = "file") -> str:
    mime_type, compression = mimetypes.guess_file_type(path)
    if mime_type is None or compression:  # notes.txt.gz is not text/plain
        return ""
    mime_type = mime_type.replace("audio/x-", "audio/")
    if kind != "file" and not mime_type.startswith(kind):
        return ""
    return mime_type


def _encode_pil(image: Any) -> bytes:
    buffer = io.BytesIO()
    if image.format == "JPEG":
        image.save(buffer, "JPEG", quality=95, exif=image.getexif())  # the orientation is in the EXIF data
    else:
        if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
            image = image.convert("RGB")
        image.save(buffer, "PNG")
    return buffer.getvalue()


class Image(Media):
    """An image input."""

    kind = "image"
    _default_mime_type = "image/jpeg"

    if TYPE_CHECKING:

        def __init__(self, source: object = None, /, **fields: str | None) -> None: ...

    @classmethod
    def from_PIL(cls, image: Any) -> Self:  # noqa: N802 - DSPy's name
        """Encode a Pillow image.

        Args:
            image: A `PIL.Image.Image`. A JPEG image is encoded as JPEG, and any other as PNG.
        """
        return cls(_encode_pil(image))


class Audio(Media):
    """An audio input. The constructor also accepts `audio_format`, such as "wav", instead of `mime_type`."""

    kind = "audio"
    _default_mime_type = "audio/mpeg"

    @classmethod
    def _validate_fields(cls, /, *args: Any, audio_format: str | None = "", **fields: Any) -> dict[str, str | None]:
        if audio_format and not fields.get("mime_type"):
            fields["mime_type"] = "audio/mpeg" if audio_format == "mp3" else f"audio/{audio_format}"
        return super()._validate_fields(*args, **fields)

    if TYPE_CHECKING:

        def __init__(self, source: object = None, /, **fields: str | None) -> None: ...


class File(Media):
    """A document input, such as a PDF."""

    kind = "file"
    _default_mime_type = "application/pdf"

    if TYPE_CHECKING:

        def __init__(self, source: object = None, /, **fields: str | None) -> None: ...


class History(BaseModel):
    """The earlier turns of a conversation.

    Args:
        messages: One dict or `Example` for each turn, with the turn's inputs and outputs keyed by field name.
    """

    model_config = _CONFIG
    input_only: ClassVar[bool] = True
    kind: ClassVar[str] = "history"

    messages: list[dict[str, Any]] = []

    @field_validator("messages", mode="before")
    @classmethod
    def _convert_examples(cls, messages: object) -> object:
        if not isinstance(messages, list | tuple):
            return messages
        return [vars(message) if isinstance(message, Example) else message for message in messages]
