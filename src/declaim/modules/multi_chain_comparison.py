"""`MultiChainComparison`, which answers after reading several earlier attempts."""

from collections.abc import Mapping, Sequence
from typing import Any

from declaim.core.errors import InputError
from declaim.core.example import Example, get_row_fields
from declaim.core.validation import require_int
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature, ensure_signature


class MultiChainComparison(Module):
    """Compare `M` attempts in one call, and return a `rationale` and the signature's outputs.

    A call takes the attempts, such as `prediction.completions`, and then the signature's inputs by name.

    Args:
        signature: A `Signature` subclass, or a string such as "question -> answer".
        M: The number of attempts.
        **options: Keyword arguments for `Predict`.
    """

    def __init__(self, signature: type[Signature] | str, M: int = 3, **options: Any) -> None:  # noqa: N803
        self.M = require_int("M", M)
        extended = ensure_signature(signature)
        self._attempt_field_names = ("reasoning", "rationale", *extended.output_fields)
        attempts = InputField(desc="earlier attempts at this task, any of which may be wrong")
        extended = extended.append("attempts", attempts, list[dict[str, Any]])
        if "rationale" not in extended.output_fields:
            rationale = OutputField(desc="where the attempts disagree, and which of them is right")
            extended = extended.prepend("rationale", rationale)
        self.predict: Predict = Predict(extended, **options)

    @loop_free
    async def aforward(self, completions: Sequence[Example | Mapping[str, Any]], **inputs: Any) -> Any:
        if len(completions) != self.M:
            raise InputError(f"MultiChainComparison expected M={self.M} completions, got {len(completions)}.")
        attempts = [
            {name: fields[name] for name in self._attempt_field_names if name in fields}
            for fields in map(get_row_fields, completions)
        ]
        if not all(attempts):
            raise InputError(f"Each completion needs one of the fields: {', '.join(self._attempt_field_names)}.")
        return await invoke_module(self.predict, (), {**inputs, "attempts": attempts})
