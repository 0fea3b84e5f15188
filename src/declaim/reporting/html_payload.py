"""The JSON that scripts/ renders. Each distinct string and prompt prefix is stored once and referenced by index."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256

from pydantic_core import to_json

from declaim.core.messages import Message, Prefix
from declaim.core.serialization import to_json_value
from declaim.core.terminal_escape import escape_control_characters
from declaim.data.json_numbers import JsonFloat, encode_exact_json
from declaim.reporting.confusion_matrix import build_confusion_matrices
from declaim.reporting.formatting import format_value
from declaim.reporting.report_data import ReportRow
from declaim.reporting.summary import collect_field_names, get_outcome_names
from declaim.tracing.trace import LMCallRecord, Span, ToolRun, Trace

MAX_TEXT_LENGTH = 200_000


class ReportPayloadEncoder:
    """Encode records as lists, to keep large reports small. The scripts destructure them in the same order."""

    def __init__(self) -> None:
        self._text_indices = {"": 0}
        self._prefix_indices: dict[Prefix, int] = {}
        self._encoded_prefixes: dict[tuple[int, ...], int] = {}

    def encode_rows(self, rows: Sequence[ReportRow], valid_labels: Mapping[str, Sequence[object]]) -> str:
        """Return the JSON for the rows of an evaluation or a run, and for their confusion matrices."""
        matrices = [
            [
                self._intern_text(matrix.field),
                len(matrix.labels),
                [*map(self._intern_text, matrix.columns)],
                matrix.cells,
            ]
            for matrix in build_confusion_matrices(rows)
        ]
        metric_names = collect_field_names(row.scores for row in rows)
        label_names = _select_label_names(rows)
        return self._serialize_payload(
            rows=[self._encode_row(row, metric_names, label_names) for row in rows],
            metrics=[*map(self._intern_text, metric_names)],
            labelNames=[*map(self._encode_exact_value, label_names)],
            validLabels=[[*map(self._encode_exact_value, valid_labels.get(name, ()))] for name in label_names],
            storageKey=_compute_storage_key(rows),
            matrices=matrices,
            outcomes=get_outcome_names(rows),
        )

    def encode_changes(self, changes: Sequence[tuple[int, ReportRow, ReportRow]]) -> str:
        """Return the JSON for the changed rows of a comparison."""
        records = []
        for position, before, after in changes:
            labels = {name: value for name, value in after.labels.items() if name in (*before.outputs, *after.outputs)}
            sides = [
                [self._encode_fields(row.outputs), self._intern_text(row.error or ""), row.score]
                for row in (before, after)
            ]
            inputs = self._encode_fields(after.inputs)
            records.append([position, inputs, self._encode_fields(labels or after.labels), *sides])
        return self._serialize_payload(changes=records)

    def encode_trace(self, trace: Trace) -> str:
        """Return the JSON for the spans of a trace."""
        return self._serialize_payload(spans=self._encode_spans(trace, {}))

    def _serialize_payload(self, **parts: object) -> str:
        texts = [
            _truncate_text(text if text.isprintable() else escape_control_characters(text))
            for text in self._text_indices
        ]
        payload = to_json({"texts": texts, "prefixes": list(self._encoded_prefixes), **parts}).decode()
        return payload.replace("<", "\\u003c")  # No text may close the script element.

    def _intern_text(self, value: object) -> int:
        text = value if type(value) is str else format_value(value)
        return self._text_indices.setdefault(text, len(self._text_indices))

    def _encode_fields(self, values: Mapping[str, object]) -> list[int]:
        return [self._intern_text(part) for pair in values.items() for part in pair]

    def _encode_exact_value(self, value: object) -> int | str:
        """Return the index of a str that is displayed unchanged, and otherwise the JSON text of `value`.

        Downloaded rows are built from these values, because displayed text is escaped and truncated.
        """
        if type(value) is str and value.isprintable() and len(value) <= MAX_TEXT_LENGTH:
            return self._intern_text(value)
        text = encode_exact_json(value if isinstance(value, JsonFloat) else to_json_value(value))
        return text.encode(errors="backslashreplace").decode()  # A lone surrogate becomes a JSON escape.

    def _encode_row(self, row: ReportRow, metric_names: Sequence[str], label_names: Sequence[str]) -> list[object]:
        return [
            self._encode_fields(row.inputs),
            self._encode_fields(row.labels),
            self._encode_fields(row.outputs),
            self._intern_text(row.feedback),
            self._intern_text(row.error or ""),
            [row.scores.get(name) for name in metric_names],
            row.confidence,
            None if row.seconds is None else round(row.seconds, 6),
            row.usage.total_tokens,
            self._encode_spans(row.trace, row.credit),
            [self._encode_exact_value(part) for pair in row.fields.items() for part in pair],
            [self._encode_exact_value(row.outputs[name]) if name in row.outputs else None for name in label_names],
        ]

    def _encode_spans(self, trace: Trace, credit: Mapping[str, float]) -> list[object]:
        spans = trace.spans
        span_indices = {span.id: index for index, span in enumerate(spans)}
        records: list[object] = []
        for span in spans:
            parent_index = span_indices.get(span.parent_id or "", -1)
            span_credit = credit.get(span.id, credit.get(span.name))
            records.append([parent_index, span_credit, *self._encode_span(span)])
        return records

    def _encode_span(self, span: Span) -> list[object]:
        steps: list[LMCallRecord | ToolRun] = sorted([*span.exchanges, *span.tool_runs], key=lambda step: step.started)
        return [
            self._intern_text(span.name),
            round(span.seconds, 6),
            span.usage.total_tokens,
            self._encode_fields(span.inputs),
            self._encode_fields(span.outputs),
            self._intern_text(str(span.error or "")),
            [
                self._encode_exchange(step) if isinstance(step, LMCallRecord) else self._encode_tool_run(step)
                for step in steps
            ],
        ]

    def _encode_exchange(self, exchange: LMCallRecord) -> list[object]:
        reply = exchange.reply
        name = "No reply"
        response = []
        if reply:
            name = f"{reply.model} (stored reply)" if reply.cached else reply.model
            for choice in (reply, *reply.others):
                if choice.thinking:
                    response += self._encode_fields({"thinking": choice.thinking})
                role = "reply, cut off" if choice.finish_reason == "length" else "reply"
                response += self._encode_message(role, choice.message)
        return [
            self._intern_text(name),
            round(exchange.seconds, 6),
            self._intern_text(str(exchange.error or "")),
            self._encode_messages(exchange.request.messages),
            response,
            self._intern_prefix(exchange.request.prefix),
        ]

    def _encode_tool_run(self, run: ToolRun) -> list[object]:
        response = self._encode_fields({run.result.error or "result": run.result.text}) if run.result else []
        return [
            self._intern_text(f"Tool {run.name}"),
            round(run.seconds, 6),
            self._intern_text(str(run.error or "")),
            self._encode_fields({"arguments": run.arguments}),
            response,
        ]

    def _intern_prefix(self, prefix: Prefix) -> int:
        if prefix not in self._prefix_indices:
            parts = self._encode_messages(prefix.messages)
            if prefix.tools:
                parts += self._encode_fields({"tools": prefix.tools})
            if prefix.schema:
                parts += self._encode_fields({"schema": prefix.schema})
            self._prefix_indices[prefix] = self._encoded_prefixes.setdefault(tuple(parts), len(self._encoded_prefixes))
        return self._prefix_indices[prefix]

    def _encode_messages(self, messages: Iterable[Message]) -> list[int]:
        return [part for message in messages for part in self._encode_message(message["role"], message)]

    def _encode_message(self, role: str, message: Message) -> list[int]:
        content = message["content"]
        if not isinstance(content, str):
            content = "".join(
                part["text"] if part["type"] == "text" else f"[{part['type']}, {part['mime_type']}]" for part in content
            )
        for call in message.get("tool_calls", ()):
            content = f"{content}\n{call['name']}({call['arguments']})".lstrip()
        return [self._intern_text(role), self._intern_text(content)]


def _select_label_names(rows: Sequence[ReportRow]) -> list[str]:
    """Return the fields whose labels can be edited."""
    label_names = collect_field_names(row.labels for row in rows)
    input_names = collect_field_names(row.inputs for row in rows)
    output_names = [name for name in collect_field_names(row.outputs for row in rows) if name not in input_names]
    compared_names = [name for name in output_names if name in label_names]
    if compared_names and all(row.scores for row in rows):
        return compared_names
    # A metric may read a label that is not named after an output.
    other_names = [name for name in label_names if name not in output_names]
    return [name for name in output_names if name != "reasoning"] + other_names


def _compute_storage_key(rows: Iterable[ReportRow]) -> str:
    """Return the key of the browser's stored edits. Edits refer to row indices, so the key depends on row order."""
    digest = sha256()
    for row in rows:
        digest.update(ascii([(name, to_json_value(value)) for name, value in row.fields.items()]).encode())
    return digest.hexdigest()[:16]


def _truncate_text(text: str) -> str:
    omitted_count = len(text) - MAX_TEXT_LENGTH
    if omitted_count <= 0:
        return text
    return f"{text[:MAX_TEXT_LENGTH]}\n[{omitted_count:,} more characters are not in this report]"
