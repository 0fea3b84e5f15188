"""Checks: labelled predicates on the value of an output field."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import get_signature

type Rule = Callable[[Any], object] | str

# Exceptions that count as a failed rule, such as the IndexError of `this[0]` on an empty list.
_RULE_FAILURE_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Check:
    """Attach a label to a rule, for the `checks` or `asserts` of an output field.

    Args:
        label: The rule's name in metadata and in error messages.
        rule: A function of the value, or an expression such as `"len(this) < 50"`. A truthy result passes.
    """

    label: str
    rule: Rule
    expression: str = field(init=False, compare=False, repr=False)
    _predicate: Callable[[Any], object] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.label, str):
            raise SignatureError(f"Check label must be a str, got {self.label!r}. Write Check(label, rule).")
        object.__setattr__(self, "_predicate", _compile_rule(self.rule))
        object.__setattr__(self, "expression", _describe_rule(self.rule))

    def __reduce__(self) -> tuple[object, ...]:
        return Check, (self.label, self.rule)

    def fault(self, value: object) -> str | None:
        """Return the reason why a value fails the rule, or None if it passes.

        Args:
            value: The value of the output field.
        """
        try:
            if self._predicate(value):
                return None
            cause = ""
        except _RULE_FAILURE_ERRORS as error:
            cause = f" ({type(error).__name__}: {error})"
        name = "" if self.label == self.expression else f" {self.label!r}"
        return f"breaks the rule{name}: {self.expression}{cause}"


type Rules = Rule | Check | Sequence[Rule | Check] | Mapping[str, Rule]


def normalize_checks(rules: Rules | None) -> tuple[Check, ...]:
    """Convert any accepted form of `rules` to checks. The default label is the rule's expression or function name."""
    if isinstance(rules, Mapping):
        return tuple(Check(label, rule) for label, rule in rules.items())
    if rules is None:
        return ()
    rule_list: Sequence[Any] = rules if isinstance(rules, list | tuple) else [rules]
    return tuple(rule if isinstance(rule, Check) else Check(_describe_rule(rule), rule) for rule in rule_list)


def _compile_rule(rule: Rule) -> Callable[[Any], object]:
    if isinstance(rule, str):
        from declaim.signatures.expressions import compile_expression

        return compile_expression(rule)
    if not callable(rule):
        raise SignatureError(f'A rule must be a function or an expression such as "len(this) < 50", got {rule!r}.')
    if inspect.iscoroutinefunction(rule) or inspect.isgeneratorfunction(rule):
        raise SignatureError(f"The rule {_describe_rule(rule)} must be a synchronous function that returns a bool.")
    if inspect.isfunction(rule):
        try:
            get_signature(rule).bind("value")
        except TypeError:
            raise SignatureError(
                f"The rule {_describe_rule(rule)} must take one argument, the field's value."
            ) from None
    return rule


def _describe_rule(rule: Rule) -> str:
    if isinstance(rule, str):
        return rule
    name: str = getattr(rule, "__name__", type(rule).__name__)
    if name == "<lambda>":
        return _get_lambda_source(rule) or name
    return name


def _get_lambda_source(rule: Callable[[Any], object]) -> str:
    """Return the body of a one-line lambda, or an empty string if its source is unavailable."""
    code = rule.__code__
    spans = [
        (start_line, end_line, start, end) for start_line, end_line, start, end in code.co_positions() if start and end
    ]
    if not spans or any(
        start_line != code.co_firstlineno or end_line != start_line for start_line, end_line, _, _ in spans
    ):
        return ""
    line = linecache.getline(code.co_filename, code.co_firstlineno).encode()
    start_column = min(span[2] for span in spans)
    end_column = max(span[3] for span in spans)
    return line[start_column:end_column].decode(errors="replace")
