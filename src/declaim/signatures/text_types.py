"""`Reasoning` and `Code`: field types that are strings."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic_core import CoreSchema, core_schema

_FENCED_BLOCK = re.compile(r"(`{3,})[\w+#.-]*[ \t]*\r?\n(.*)\n\1", re.DOTALL)


class Reasoning(str):
    """A str that contains a model's reasoning.

    Args:
        content: The text.
    """

    __slots__ = ()

    def __new__(cls, content: str = "") -> Self:
        return super().__new__(cls, content)

    @property
    def content(self) -> str:
        """The text, as a plain str."""
        return str(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


class Code(str):
    """A str of source code, without a Markdown fence. `Code["sql"]` names the language; the default is Python.

    Args:
        code: The source code.
        language: Its language.
    """

    language: str

    def __new__(cls, code: str = "", language: str = "python") -> Self:
        instance = super().__new__(cls, code)
        instance.language = language
        return instance

    @property
    def code(self) -> str:
        """The source code, as a plain str."""
        return str(self)

    def __class_getitem__(cls, language: str) -> Any:
        return Annotated[cls, CodeLanguage(language)]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return CodeLanguage("python").__get_pydantic_core_schema__(source, handler)


@dataclass(frozen=True, slots=True)
class CodeLanguage:
    """The `Annotated` metadata of `Code[language]`."""

    language: str

    def __call__(self, text: str) -> Code:
        """Convert `text` to `Code`. Text around a fenced block is rejected, because it is not code."""
        stripped = text.strip()
        block = _FENCED_BLOCK.fullmatch(stripped)
        if block and f"\n{block[1]}" not in block[2]:
            return Code(block[2], self.language)
        is_fenced = stripped.startswith("```") or stripped.endswith("\n```") or f"\n```{self.language}\n" in stripped
        if is_fenced and self.language.lower() not in ("markdown", "md") and not isinstance(text, Code):
            raise ValueError("expected only code, or exactly one fenced block with no text around it")
        return Code(text, self.language)

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> CoreSchema:
        metadata = {"pydantic_js_updates": {"description": f"{self.language} source code"}}
        return core_schema.no_info_after_validator_function(self, core_schema.str_schema(), metadata=metadata)
