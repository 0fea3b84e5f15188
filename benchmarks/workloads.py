"""The two jobs that every library is given. Each input holds a tag that must come back in its answer."""

import json
import re
from enum import StrEnum
from itertools import count
from typing import Any, NamedTuple

from pydantic import BaseModel


class Answer(BaseModel):
    answer: str


class Severity(StrEnum):
    LOW = "Low"
    MEDIUM = "Medium"
    HIGH = "High"


class Finding(BaseModel):
    title: str
    quote: str
    severity: Severity
    confidence: float
    line: int


class Report(BaseModel):
    findings: list[Finding]


SENTENCE = "Revenue rose in the third quarter while costs held steady."
DOCUMENT = " ".join([SENTENCE] * 40)[:2048]
TAG_PLACEHOLDER = "@"  # where the tag goes in a reply
TAG = re.compile(r"tag-\d+")

_numbers = count(1)


def build_report(title: str) -> Report:
    rows = [(f"Finding {n}" if n else title, list(Severity)[n % 3], 0.5 + n / 32, n + 1) for n in range(10)]
    return Report(findings=[Finding(title=t, quote=SENTENCE, severity=s, confidence=c, line=n) for t, s, c, n in rows])


class Workload(NamedTuple):
    name: str
    instruction: str
    input_name: str
    text: str
    output_name: str
    output: BaseModel
    demos: list[tuple[str, BaseModel]]

    def generate_input(self) -> str:
        return f"tag-{next(_numbers)} {self.text}"

    def check(self, text: str, result: Any) -> None:
        tag = text[: text.index(" ")]
        if self.name == "small":
            is_correct = result.answer == tag
        else:
            first, *middle, last = result.findings
            actual = first.title, len(middle), last.severity.value, last.confidence, last.line
            is_correct = actual == (tag, 8, "Low", 0.78125, 10)
        if not is_correct:
            raise AssertionError(f"{tag} was answered with {result!r}")

    def chat(self) -> list[dict[str, str]]:
        """The instruction and demos, for libraries that take messages."""
        messages = [{"role": "system", "content": self.instruction}]
        for text, output in self.demos:
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": output.model_dump_json()}]
        return messages

    def reply(self, *, markers: bool) -> str:
        """A model's text, with `TAG_PLACEHOLDER` for the tag."""
        if not markers:
            return self.output.model_dump_json()
        value = self.output.model_dump(mode="json")[self.output_name]
        text = value if isinstance(value, str) else json.dumps(value)
        return f"[[ ## {self.output_name} ## ]]\n{text}\n\n[[ ## completed ## ]]"


def format_xml(fields: dict[str, Any]) -> str:
    """Format a reply as DSPy's default adapter expects it. After any other format, DSPy sends a second request."""

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return "\n".join(format_xml({"item": item}) for item in value)
        return format_xml(value) if isinstance(value, dict) else str(value)

    return "\n".join(f"<{name}>\n{format_value(value)}\n</{name}>" for name, value in fields.items())


_DEMOS = [(f"Demo {n}. {DOCUMENT}", build_report("Finding 0")) for n in range(16)]
WORKLOADS = {
    "small": Workload(
        "small",
        "Answer the question.",
        "question",
        "What is the capital of France?",
        "answer",
        Answer(answer=TAG_PLACEHOLDER),
        [],
    ),
    "large": Workload(
        "large",
        "List the findings in the document.",
        "document",
        DOCUMENT,
        "findings",
        build_report(TAG_PLACEHOLDER),
        _DEMOS,
    ),
}
