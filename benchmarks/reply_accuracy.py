"""Counts the replies in a labelled corpus that are parsed correctly, rejected though readable, or parsed incorrectly.

Usage: python benchmarks/reply_accuracy.py [CORPUS]. The default corpus is model-written and model-labelled.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from declaim import AdapterParseError
from declaim.core.messages import Reply
from declaim.core.usage import Usage

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.replies import ADAPTERS, make_signature
from support.reply_types import resolve_type

DEFAULT_CORPUS = Path(__file__).parents[1] / "tests/fixtures/replies/unseen.jsonl"


def classify_case(case: dict[str, Any]) -> str:
    """Return the outcome of parsing the reply of `case`, compared with its label."""
    signature = make_signature({name: resolve_type(annotation) for name, annotation in case["outputs"].items()})
    reply = Reply(case["reply"], Usage(), finish_reason=case["finish_reason"])
    try:
        parsed = ADAPTERS[case["format"]].parse(signature, reply, {"question": case.get("question", "What is it?")})
    except AdapterParseError:
        if "expect" not in case:
            return "right"
        return "rejected, as the label allows" if case.get("may_refuse") else "rejected though readable"
    actual = json.dumps(to_jsonable_python(parsed.values), sort_keys=True)
    return "right" if actual == json.dumps(case.get("expect"), sort_keys=True) else "silently wrong"


def main() -> None:
    case_ids = defaultdict(list)
    for line in Path(sys.argv[1] if sys.argv[1:] else DEFAULT_CORPUS).read_bytes().splitlines():
        case = json.loads(line)
        case_ids[classify_case(case)].append(case["id"])
    for outcome, ids in sorted(case_ids.items()):
        print(f"{outcome}: {len(ids)}", *([] if outcome == "right" else ids))


if __name__ == "__main__":
    main()
