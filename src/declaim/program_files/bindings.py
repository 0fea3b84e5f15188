"""The models, tools, functions and endpoints that the loading code provides. A file can use no others."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError
from declaim.lm.lm import LM
from declaim.lm.redaction import strip_url_credentials
from declaim.program_files.errors import DocumentError, DocumentPath, report_errors_at
from declaim.program_files.schema import ModelSpec
from declaim.tools.tool import Tool
from declaim.tools.toolset import Tools, ToolSet

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike

type Functions = Mapping[str, Callable[..., object]] | Iterable[Callable[..., object]]
type Endpoints = Mapping[str, str | None] | Iterable[str]


class HostBindings:
    """Resolves the names in a program file to objects. The arguments are those of `Program.load`.

    Each method takes the `path` of the name in the document, and raises `DocumentError` if it is not bound.
    """

    def __init__(
        self,
        *,
        lm: LM | None = None,
        models: Mapping[str, LM] | None = None,
        tools: Tools | Mapping[str, Any] = (),
        functions: Functions = (),
        endpoints: Endpoints = (),
        embedder: EmbedderLike | None = None,
    ) -> None:
        if isinstance(endpoints, str) or callable(functions):
            raise ConfigurationError("endpoints and functions must each be a list or a dict, even for one item.")
        self.lm = lm
        self.embedder = embedder
        self.models = dict(models or {})
        if not all(isinstance(model, LM) for model in (*self.models.values(), *filter(None, [lm]))):
            raise ConfigurationError("lm and the values of models must be LM instances, such as LM('provider/name').")
        if isinstance(tools, Mapping) and not isinstance(tools, ToolSet):
            tools = [
                tool.copy(name=name) if isinstance(tool, Tool) else Tool(tool, name) for name, tool in tools.items()
            ]
        self.tools = ToolSet(tools)
        if not isinstance(functions, Mapping):
            functions = {function.__name__: function for function in functions}
        self.functions = dict(functions)
        if not isinstance(endpoints, Mapping):
            endpoints = dict.fromkeys(endpoints)
        self._api_key_by_url = {url.rstrip("/"): api_key for url, api_key in endpoints.items()}

    def resolve_model(self, name: str, spec: ModelSpec) -> LM:
        """Return the LM for the entry `name` under `models`: the host's override, or one built from `spec`."""
        url = spec.api_base
        url_path = ("models", name, "api_base")
        options = spec.options.model_dump(exclude_defaults=True)
        # Built even if it is overridden, so that a file's validity does not depend on the bindings.
        with report_errors_at("models", name):
            lm = LM(spec.model, api_base=url, model_type=spec.model_type, **options)
        if url is not None and (strip_url_credentials(url) or "").lower() != url.lower():
            raise DocumentError(url_path, "this URL contains a secret. The host provides the key for every endpoint.")
        if override := self.models.get(name, self.lm):
            return override
        if url is None:
            return lm
        return lm.copy(api_key=self.get_api_key(url, url_path))

    def get_api_key(self, url: str, path: DocumentPath) -> str | None:
        """Return the API key of the allowed endpoint `url`, or None if it has no key."""
        if url.rstrip("/") not in self._api_key_by_url:
            raise DocumentError(
                path,
                f"the file would send prompts to {url[:200]!r}, which has not been allowed. If you trust it, pass it "
                "in endpoints= (on the command line, --allow-endpoint), or override the model with lm= (--lm).",
            )
        return self._api_key_by_url[url.rstrip("/")]

    def get_tool(self, name: str, path: DocumentPath) -> Tool:
        """Return the tool bound to `name`."""
        if name not in self.tools:
            raise DocumentError(path, _format_missing_binding("tool", name))
        return self.tools[name]

    def get_function(self, name: str, path: DocumentPath) -> Callable[..., object]:
        """Return the function bound to `name`."""
        function = self.functions.get(name)
        if not callable(function):
            raise DocumentError(path, _format_missing_binding("function", name))
        return function


def _format_missing_binding(kind: str, name: str) -> str:
    return (
        f"the file uses the {kind} {name[:80]!r}, which was not provided. "
        f"Pass it in {kind}s= (on the command line, --{kind} MODULE:ATTRIBUTE)."
    )
