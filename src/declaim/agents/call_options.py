"""Keep the `lm=`, `config=` and `demos=` of an agent's call across a suspension."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from declaim.core.errors import DataError, InputError
from declaim.core.messages import JsonObject
from declaim.core.serialization import to_json_value, to_strict_json_value
from declaim.lm.lm import LM
from declaim.modules.predict import Predict
from declaim.modules.state.demo_state import dump_demos, load_demos
from declaim.runtime.settings import get_setting
from declaim.tracing.request_keys import PER_CALL_KEYWORDS, hash_text


def _get_option_names(predictor: Predict[Any]) -> frozenset[str]:
    return PER_CALL_KEYWORDS.difference(predictor.signature.input_fields)


def _describe_lm(lm: LM) -> JsonObject:
    """Return data that is equal for LMs with the same endpoint and options, and that holds no credentials."""
    options = to_json_value(dict(sorted(lm.kwargs.items())))
    return {"model": lm.model, "hash": hash_text(repr([lm.request_scope, lm.binding.cache_key_suffix, options]))}


def dump_call_options(predictor: Predict[Any], kwargs: Mapping[str, Any]) -> JsonObject:
    """Return the options among a call's `kwargs` as JSON data. An option that has no JSON form becomes None."""
    stored: JsonObject = {name: None for name in sorted(_get_option_names(predictor)) if kwargs.get(name) is not None}
    if "lm" in stored:
        stored["lm"] = _describe_lm(kwargs["lm"])
    if "config" in stored:
        with suppress(ValueError):
            stored["config"] = to_strict_json_value(dict(kwargs["config"]))
    if "demos" in stored and isinstance(kwargs["demos"], list | tuple):  # an iterator has been consumed
        with suppress(DataError):
            stored["demos"] = dump_demos("self", predictor.demo_signature, kwargs["demos"])
    return stored


def restore_call_options(predictor: Predict[Any], stored: JsonObject, supplied: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a resumed call, or raise `InputError` if one is neither stored nor supplied.

    Args:
        predictor: The predictor that resumes.
        stored: The result of `dump_call_options`.
        supplied: The options that were passed to `resume`, which take precedence.
    """
    option_names = _get_option_names(predictor)
    if unknown_names := supplied.keys() - option_names:
        expected_names = ", ".join(["approvals", "results", *sorted(option_names)])
        raise InputError(f"resume has no argument {min(unknown_names)!r}. Expected one of: {expected_names}.")
    options = {name: value for name, value in supplied.items() if value is not None}
    for name in sorted((stored.keys() & option_names) - options.keys()):
        data = stored[name]
        if data is None:
            raise InputError(f"The suspended call had {name}=, which has no JSON form. Pass {name}= to resume too.")
        if name == "lm":
            options[name] = _require_equal_lm(predictor, data)
        elif name == "demos":
            options[name] = load_demos("self", predictor.demo_signature, data)
        else:
            options[name] = data
    return options


def _require_equal_lm(predictor: Predict[Any], description: JsonObject) -> LM:
    lm: LM | None = predictor.lm or get_setting("lm")
    if lm is None or _describe_lm(lm) != description:
        raise InputError(
            f"The suspended call had lm=LM({description['model']!r}), which is not the agent's current LM. A "
            "suspension holds no credentials, so pass lm= to resume too."
        )
    return lm
