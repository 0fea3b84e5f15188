"""Training rows identified by a hash of their content, and deterministic orderings of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from random import Random

from declaim.core.example import Example
from declaim.core.serialization import to_json_value
from declaim.data.examples import get_example_inputs


def serialize_fields(fields: Mapping[str, object], on_unknown: Callable[[object], str] = repr) -> str:
    """Serialize `fields` to a string that does not depend on the order of the keys."""
    return repr([(name, to_json_value(fields[name], on_unknown=on_unknown)) for name in sorted(fields)])


def compute_digest(text: str) -> bytes:
    """Return a 128-bit hash of `text`."""
    return blake2b(text.encode(), digest_size=16).digest()


class TrainingRow:
    """An example with content hashes. A value without a JSON form is hashed by identity: its `repr` may omit state."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.inputs = get_example_inputs(example)

    @property
    def labels(self) -> dict[str, object]:
        return {name: value for name, value in vars(self.example).items() if name not in self.inputs}

    @cached_property
    def content_hash(self) -> bytes:
        """The hash of the inputs and the labels."""
        return compute_digest(serialize_fields(vars(self.example), object.__repr__))

    @cached_property
    def input_hash(self) -> bytes:
        """The hash of the inputs only."""
        return compute_digest(serialize_fields(self.inputs, object.__repr__))


def shuffle_copy[T](items: Sequence[T], rng: Random) -> list[T]:
    """Return the elements of `items` in random order."""
    # Unlike `Random.shuffle`, `Random.random` is guaranteed to give the same sequence in every Python version.
    return sorted(items, key=lambda _: rng.random())


def iter_minibatches(rows: Sequence[TrainingRow], size: int, rng: Random) -> Iterator[list[TrainingRow]]:
    """Yield full batches of `size` rows indefinitely, reshuffling after each epoch."""
    while True:
        epoch = shuffle_copy(rows, rng)
        for start in range(0, len(epoch) - size + 1, size):
            yield epoch[start : start + size]


def interleave_by_class(rows: Sequence[TrainingRow], field_names: Sequence[str]) -> list[TrainingRow]:
    """Reorder `rows` so that every class occurs once before any class occurs twice.

    The class is the first categorical field in `field_names`, or the combination of all of them if there is none.
    """
    columns = [[repr(vars(row.example).get(name)) for row in rows] for name in field_names]
    categorical_columns = [column for column in columns if _is_categorical(column)]
    classes = zip(*(categorical_columns[:1] or columns), strict=True)
    class_counts: Counter[tuple[str, ...]] = Counter()
    ranks = {}
    for row, row_class in zip(rows, classes, strict=True):
        class_counts[row_class] += 1
        ranks[row] = class_counts[row_class]
    return sorted(rows, key=ranks.__getitem__)


def _is_categorical(column: list[str]) -> bool:
    return 1 < len(set(column)) <= len(column) / 2 and "None" not in column
