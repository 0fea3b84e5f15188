"""`Type`: the base class of input types that define their own prompt text."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from declaim.core.media import Image
from declaim.core.messages import MediaPart, current_attachments


class Type(BaseModel):
    """A pydantic model whose `format` method gives its text as an input. Outputs and saved demos use its fields."""

    def format(self) -> str | Sequence[Mapping[str, Any]]:
        """Return the text for the prompt, or a list of Chat Completions `text` and `image_url` content parts."""
        raise NotImplementedError

    @model_serializer(mode="wrap")
    def _serialize_value(self, serialize_fields: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]  # a return type would replace the schema
        attachments = current_attachments.get()  # set only while inputs are written into a prompt
        if attachments is None or type(self).format is Type.format:
            return serialize_fields(self)
        content = self.format()
        if isinstance(content, str):
            return content
        return "\n".join(_format_content_part(part, attachments) for part in content)


def _format_content_part(part: Mapping[str, Any], attachments: dict[int, tuple[str, MediaPart]]) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            tag = f"<image {len(attachments) + 1}>"
            image_part = Image(url).as_part()
            attachments[id(image_part)] = (tag, image_part)  # the entry keeps its key's object alive
            return tag
    raise ValueError(f"format() must return a str, or `text` and `image_url` parts, got {repr(part)[:80]}")
