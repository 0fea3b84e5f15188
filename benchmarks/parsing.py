"""CPU time to read a reply, as a ratio to pydantic's own `model_validate_json`, and its growth on adversarial text."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from workloads import WORKLOADS

from declaim import AdapterParseError
from declaim.adapters.parser import parse_reply
from declaim.adapters.streaming_parser import StreamingFieldParser
from declaim.signatures.fields import Field
from declaim.signatures.validator import FieldSetValidator

MARKER = "[[ ## answer ## ]]\n"
UNITS = [*"{[\"'` \n\\#<*-1,:(a", '{"a":', '{"a":1} ', "{a ", "[[ ## ", "[[ ## x ## ]] ", MARKER, "```\n", "<think>"]
UNITS += ["</think>", "<think></think>", "/*", "- a\n", "a: b\n", '" ', "1,", '"a",', "<a></a>", "<think> ", "{a:b:"]
PREFIXES = ["", MARKER, f"{MARKER}[", '{"answer": ', '{"answer": "', '{"answer": [']


def measure_microseconds(job: Callable[[], Any], repeats: int) -> float:
    """Return the minimum CPU time of one run, in microseconds."""
    best = float("inf")
    for _ in range(3):
        start = time.process_time()
        for _ in range(repeats):
            job()
        best = min(best, time.process_time() - start)
    return best / repeats * 1e6


def stream_text(validator: FieldSetValidator, text: str) -> None:
    fields = StreamingFieldParser(validator)
    for start_index in range(0, len(text), 4):
        fields.feed(text[start_index : start_index + 4])
    fields.close()


def parse_text(validator: FieldSetValidator, text: str) -> None:
    with contextlib.suppress(AdapterParseError):
        parse_reply(validator, text, prefer="json" if text.startswith("{") else "markers")


def measure_typical_replies() -> None:
    print(f"{'workload':10}{'job':22}{'µs':>10}{'x pydantic':>12}")
    for work in WORKLOADS.values():
        model, as_json = type(work.output), work.reply(markers=False)
        validator = FieldSetValidator(
            "Outputs", [Field(name, field.annotation) for name, field in model.model_fields.items()]
        )
        inputs = FieldSetValidator("Inputs", [Field(work.input_name, str)])
        jobs = {
            "pydantic alone": partial(model.model_validate_json, as_json),
            "validate inputs": partial(inputs.validate, {work.input_name: work.text}),
            "read JSON": partial(parse_reply, validator, as_json, prefer="json"),
            "read markers": partial(parse_reply, validator, work.reply(markers=True), prefer="markers"),
            "read JSON in prose": partial(parse_reply, validator, f"Here:\n```json\n{as_json}\n```", prefer="json"),
            "stream JSON": partial(stream_text, validator, as_json),
        }
        times = {name: measure_microseconds(job, 500) for name, job in jobs.items()}
        for name, microseconds in times.items():
            print(f"{work.name:10}{name:22}{microseconds:10.1f}{microseconds / times['pydantic alone']:12.1f}")


def measure_adversarial_replies() -> None:
    print(f"\n{'worst growth for 8 times the text (8 is linear)':50}{'ratio':>7}{'µs a character':>16}")
    output_types = {"str": str, "int": int, "list[str]": list[str], "dict": dict}
    for job, name in [*((parse_text, name) for name in output_types), (stream_text, "str")]:
        validator, rows = FieldSetValidator("Outputs", [Field("answer", output_types[name])]), []
        for prefix in PREFIXES:
            for unit in UNITS:
                texts = [prefix + unit * (size // len(unit)) + "x" for size in (1000, 8000)]
                short, long = (measure_microseconds(partial(job, validator, text), 1) for text in texts)
                rows.append((long / max(short, 100), long / 8000, repr(prefix + unit)))
        ratio, _, text = max(rows)
        print(f"{f'{job.__name__} {name}, {text}':50}{ratio:7.1f}{max(cost for _, cost, _ in rows):16.1f}")


if __name__ == "__main__":
    measure_typical_replies()
    measure_adversarial_replies()
