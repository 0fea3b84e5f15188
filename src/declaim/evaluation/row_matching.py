"""Identify rows by their content, independently of their order."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence, Set
from hashlib import sha256

from declaim.core.example import Example, get_input_keys
from declaim.core.serialization import to_json_value


def encode_fields(example: Example, names: Set[str] | None = None) -> str:
    """Return the canonical JSON of the fields in `names`, or of all fields. A saved row encodes as the original."""
    fields = {name: to_json_value(value) for name, value in vars(example).items() if names is None or name in names}
    return json.dumps(fields, sort_keys=True)


def compute_data_hash(examples: Iterable[Example]) -> str:
    """Return the SHA-256 of the fields of `examples`. The order of rows and of columns does not count."""
    row_hashes = sorted(sha256(encode_fields(example).encode()).digest() for example in examples)
    return sha256(b"".join(row_hashes)).hexdigest()


def get_shared_field_names(before: Sequence[Example], after: Sequence[Example]) -> set[str]:
    """Return the names of the fields that occur in both lists."""
    before_names = {name for example in before for name in vars(example)}
    return {name for example in after for name in vars(example) if name in before_names}


def match_rows(before: Sequence[Example], after: Sequence[Example]) -> dict[int, int]:
    """Return the index in `before` of each row of `after` that has the same inputs. No row is matched twice."""
    shared_names = get_shared_field_names(before, after)
    # One program may take more of a row's fields as inputs than the other.
    input_names = shared_names & {name for example in (*before, *after) for name in get_input_keys(example) or ()}
    if not input_names:
        return {}
    matches: dict[int, int] = {}
    # Among rows with equal inputs, those whose other fields are equal too are paired first.
    for names in (shared_names, input_names):
        matched_indices = set(matches.values())
        candidates = defaultdict[str, deque[int]](deque)
        for index, example in enumerate(before):
            if index not in matched_indices:
                candidates[encode_fields(example, names)].append(index)
        for index, example in enumerate(after):
            if index not in matches and (indices := candidates.get(encode_fields(example, names))):
                matches[index] = indices.popleft()
    return dict(sorted(matches.items()))
