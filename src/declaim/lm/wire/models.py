"""Capabilities of each model family. They are data, so that users can prepend rules for new models."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Traits:
    """The features of an API that one model supports.

    Args:
        options: The subset of "temperature", "seed" and "n" that the library may set automatically.
        schema: Whether the model supports constrained JSON.
        schema_with_tools: Whether the model can still call tools when the request has a schema.
        cache_marks: Whether the model accepts a cache breakpoint at the end of the fixed prefix.
        thinking_budgets: Whether the model takes a thinking budget in tokens instead of an effort level.
        max_tokens: The default token limit, sent only to APIs that require one.
        logprobs: Whether the model may return token log probabilities.
        lowest_effort: The value that replaces `reasoning_effort="none"` on Claude and Gemini. Some models always think.
        native_reasoning: Whether the model may refuse a `reasoning` output, so that its thinking summary is used.
    """

    options: frozenset[str] = frozenset()
    schema: bool = True
    schema_with_tools: bool = True
    cache_marks: bool = False
    thinking_budgets: bool = False
    max_tokens: int = 20_000
    logprobs: bool = False
    lowest_effort: str = "none"
    native_reasoning: bool = False


_SAMPLING = frozenset({"temperature", "seed", "n"})
_TEMPERATURE = frozenset({"temperature"})
_SEED = frozenset({"seed"})
_OLDER_CLAUDE = Traits(_TEMPERATURE, cache_marks=True, thinking_budgets=True)
_CURRENT_CLAUDE = Traits(cache_marks=True, native_reasoning=True)
_GEMINI_2 = Traits(_SAMPLING, schema_with_tools=False, thinking_budgets=True)
_GEMINI_3 = Traits(frozenset({"temperature", "seed"}), lowest_effort="minimal")
_OPENROUTER_CACHED = Traits(cache_marks=True, schema_with_tools=False)

_GPT_WITH_BREAKPOINTS = r"gpt-(5\.([6-9]|\d\d)|[6-9])"
# The models that have Anthropic's `reasoning_extraction` classifier.
_CLAUDE_WITH_CLASSIFIER = r"claude-(fable|mythos|opus-[5-9]|(sonnet|haiku)-(5[-.][5-9]\b|[6-9])|[a-z]+-latest)"

# Each rule is a pattern for the start of "family/model". The first match applies.
RULES: list[tuple[str, Traits]] = [
    (r"openai/(ft:)?(gpt-3|gpt-4($|-|:))", Traits(_SAMPLING, schema=False, logprobs=True)),
    (r"openai/(ft:)?gpt-4", Traits(_SAMPLING, logprobs=True)),
    (rf"openai/{_GPT_WITH_BREAKPOINTS}", Traits(cache_marks=True)),
    (r"openai/", Traits()),
    (r"anthropic/.*claude-3-[57]", replace(_OLDER_CLAUDE, schema=False, max_tokens=8192)),
    (r"anthropic/.*claude-3", replace(_OLDER_CLAUDE, schema=False, max_tokens=4096)),
    (r"anthropic/.*claude-\w+-4(-0\b|-\d{8}|$)", replace(_OLDER_CLAUDE, schema=False)),
    (r"anthropic/.*claude-\w+-4-[15]\b", _OLDER_CLAUDE),
    (r"anthropic/.*claude-\w+-4-6\b", Traits(_TEMPERATURE, cache_marks=True)),
    (r"anthropic/.*claude-sonnet-5-5\b", replace(_CURRENT_CLAUDE, lowest_effort="between_tools")),
    (r"anthropic/.*claude-(haiku-5-5\b|opus-5(?!-[1-9]\b))", _CURRENT_CLAUDE),
    (rf"anthropic/.*{_CLAUDE_WITH_CLASSIFIER}", replace(_CURRENT_CLAUDE, lowest_effort="low")),
    (r"anthropic/.*claude", Traits(cache_marks=True)),
    (r"anthropic/", replace(_OLDER_CLAUDE, schema_with_tools=False, max_tokens=8192)),  # a compatible server
    (r"gemini/(models/)?gemini-2\.5-(pro|flash$)", replace(_GEMINI_2, lowest_effort="minimal")),
    (r"gemini/(models/)?gemini-[12]", _GEMINI_2),
    (r"gemini/(models/)?gemini-3(\.[01])?-pro", replace(_GEMINI_3, lowest_effort="low")),
    (r"gemini/(models/)?gemini-3(\.[01])?-", _GEMINI_3),
    (r"gemini/(models/)?gemma", replace(_GEMINI_3, schema=False)),
    (r"gemini/(models/)?gemini-(3\.[56]-flash|.*flash-lite|helium)", Traits(_SEED, lowest_effort="minimal")),
    (r"gemini/", Traits(_SEED, lowest_effort="low")),
    (rf"openrouter/~?anthropic/{_CLAUDE_WITH_CLASSIFIER}", replace(_OPENROUTER_CACHED, native_reasoning=True)),
    (rf"openrouter/~?(anthropic/|openai/({_GPT_WITH_BREAKPOINTS}|gpt-.*latest))", _OPENROUTER_CACHED),
    (r"openrouter/", Traits(schema_with_tools=False)),  # with a schema, extra options would exclude hosts
    (r"bedrock/.*amazon\.nova", Traits(_TEMPERATURE, schema=False)),
    (r"bedrock/", Traits(_TEMPERATURE, schema_with_tools=False)),
    (r"deepseek/", Traits(_TEMPERATURE, schema=False)),
    (r"(mistral|databricks)/", Traits(_TEMPERATURE, schema_with_tools=False)),
    (r"vllm/", Traits(_SAMPLING, schema_with_tools=False, logprobs=True)),
    (rf"compatible/.*{_CLAUDE_WITH_CLASSIFIER}", Traits(native_reasoning=True)),
    (r"compatible/(.*/)?(gpt-[5-9]|o\d|claude-)", Traits()),  # a gateway in front of a hosted reasoning model
    (r"", Traits(frozenset({"temperature", "seed"}), schema_with_tools=False, logprobs=True)),
]


def get_traits(family: str, model: str) -> Traits:
    """Return the traits of the first matching rule in `RULES`.

    Args:
        family: The provider name, or "compatible" for an unidentified server.
        model: The model name, without the provider prefix.
    """
    return next(traits for pattern, traits in RULES if re.match(pattern, f"{family}/{model}"))
