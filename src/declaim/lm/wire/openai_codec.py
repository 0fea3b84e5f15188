"""What OpenAI's Chat Completions and Responses APIs have in common."""

from urllib.parse import quote

from declaim.core.messages import JsonObject, MediaPart, Prefix, ToolSpec
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.codec import Codec, get_dialect_schema
from declaim.lm.wire.tool_schemas import rewrite_tools

# The lookahead excludes errors that only quote the request body.
CACHE_BREAKPOINT_REJECTED_PATTERN = r"prompt_cache_breakpoint(?!\W+mode)"


class OpenAICodec(Codec):
    """The base class of the codecs for both APIs, on OpenAI, Azure and compatible servers."""

    def _encode_openai_schema(self, prefix: Prefix) -> JsonObject | None:
        """Return the schema object of both OpenAI APIs. Compatible servers fall back to non-strict mode."""
        host = self.target.host
        if host == "azure" or (host == "openai" and self.target.model.startswith("ft:")):
            dialects = [schema_dialects.OPENAI_STRUCTURAL]
        elif host == "openai":
            dialects = [schema_dialects.OPENAI]
        else:
            dialects = [schema_dialects.COMPATIBLE_STRICT, schema_dialects.COMPATIBLE]
        for dialect in dialects:
            if schema := get_dialect_schema(dialect, prefix):
                return {"name": "reply", "schema": schema, "strict": not dialect.supports_optional_keys}
        return None

    def _rewrite_openai_tools(self, prefix: Prefix) -> list[ToolSpec]:
        """Return the tools in the dialect of the host of an OpenAI API."""
        is_openai = self.target.host in ("openai", "azure")
        return rewrite_tools(prefix.tools, schema_dialects.OPENAI if is_openai else schema_dialects.COMPATIBLE)

    def _should_mark_openai_cache(self, options: JsonObject) -> bool:
        """Return whether an OpenAI API gets a cache breakpoint. Azure's dated API versions do not define one."""
        if options.get("api_version", self.target.api_version) != "v1":
            return False
        return self.target.traits.cache_marks and "prompt_cache_breakpoint" not in self._rejected_fields

    def _get_azure_path(self, options: JsonObject, operation_path: str, deployment_path: str) -> str:
        version = str(options.get("api_version", self.target.api_version))
        if version == "v1":
            return f"/v1{operation_path}"
        return f"{deployment_path}{operation_path}?api-version={quote(version)}"


def get_media_url(part: MediaPart) -> str:
    """Return the URL of a media part, or a data URL with its content.

    Args:
        part: An image, audio or file part.
    """
    return part.get("url") or f"data:{part['mime_type']};base64,{part['data']}"


def get_filename(part: MediaPart) -> str:
    """Return a part's filename, or derive one from its MIME type: OpenAI infers the file type from the extension.

    Args:
        part: A file part.
    """
    from mimetypes import guess_extension

    return part.get("filename") or f"file{guess_extension(part['mime_type']) or ''}"
