"""A scripted LM, for tests and examples."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from declaim.core.errors import ConfigurationError
from declaim.core.example import Example
from declaim.core.messages import Message, Reply, Request, get_message_text
from declaim.core.usage import Usage
from declaim.lm.lm import LM
from declaim.lm.messages import CHARACTERS_PER_TOKEN, estimate_prompt_tokens
from declaim.lm.provider import Capabilities

type ScriptedAnswer = Mapping[str, object] | Example | str
type AnswerScript = (
    Sequence[ScriptedAnswer] | Mapping[str, ScriptedAnswer] | Callable[[list[Message]], ScriptedAnswer | None]
)

_NO_ANSWER_REPLY = "DummyLM has no answer for this request."


class DummyLM(LM):
    """Answer requests from a script. Prompts are rendered and replies are parsed as for a real model.

    When the script has no answer, the reply is an error message that fails to parse. Token counts are estimated from
    the length of the text.

    Args:
        answers: The script. An answer is a dict of output fields, or the raw text of a reply. A list of answers is
            consumed in order. A function receives the request's messages and returns an answer. A dict maps
            substrings to answers: the last message is searched first, then the call's earlier messages, but never
            the instruction or the demos. Longer substrings take precedence.
        model: The model name in history, usage and traces.
        **options: Options of `LM`. `cache` defaults to False.
    """

    def __init__(self, answers: AnswerScript, *, model: str = "dummy", **options: Any) -> None:
        if options.pop("follow_examples", False):
            raise ConfigurationError(
                "DummyLM does not support follow_examples. Pass a function, which receives the demos as messages."
            )
        super().__init__(model, provider=_ScriptedProvider(answers), **{"cache": False, **options})


class _ScriptedProvider:
    def __init__(self, answers: AnswerScript) -> None:
        self.cache_key_suffix = os.urandom(8).hex()  # scripts never share cached replies
        self.queue: deque[ScriptedAnswer] = deque()
        self.answers_by_substring: list[tuple[str, ScriptedAnswer]] = []
        self.function: Callable[[list[Message]], ScriptedAnswer | None] | None = None
        if isinstance(answers, Mapping):
            entries = [(str(key), _normalize_answer(answer)) for key, answer in answers.items()]
            self.answers_by_substring = sorted(entries, key=lambda entry: len(entry[0]), reverse=True)
        elif callable(answers):
            self.function = answers
        elif isinstance(answers, str):
            raise ConfigurationError(
                f"DummyLM answers must be a list, a dict or a function, got a str. Write DummyLM([{answers!r}])."
            )
        else:
            self.queue.extend(map(_normalize_answer, answers))

    @property
    def answers_in_order(self) -> bool:
        """Whether a copy in another process would give different answers."""
        return any(answer != self.queue[0] for answer in self.queue)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            structured_output=True,
            media=frozenset({"image", "audio", "file"}),
            options=frozenset({"temperature", "seed", "n"}),
            instant=True,
        )

    def chat(self, request: Request) -> Reply:
        constrained = request.prefix.schema is not None
        text = self._render_reply(request, constrained)
        usage = Usage(estimate_prompt_tokens(request), len(text) // CHARACTERS_PER_TOKEN + 1, 0, 0, 0, 1)
        reply = Reply(text, usage, constrained=constrained)
        if "n" in request.options:
            texts = [self._render_reply(request, constrained) for _ in range(request.options["n"] - 1)]
            reply.others = [Reply(text, Usage(), constrained=constrained) for text in texts]
            usage.completion_tokens += sum(map(len, texts)) // CHARACTERS_PER_TOKEN
        return reply

    def _render_reply(self, request: Request, as_json: bool) -> str:
        answer = self._select_answer(request)
        if answer is None:
            return _NO_ANSWER_REPLY
        if isinstance(answer, str):
            return answer
        fields = answer if type(answer) is dict else _to_field_dict(answer)
        return to_json(fields, by_alias=True).decode() if as_json else _format_with_markers(fields)

    def _select_answer(self, request: Request) -> ScriptedAnswer | None:
        if self.function:
            return self.function(request.chat)
        if self.answers_by_substring:
            for message in reversed(request.messages):
                if message["role"] != "assistant":
                    text = get_message_text(message)
                    for key, answer in self.answers_by_substring:
                        if key in text:
                            return answer
        try:
            return self.queue.popleft()
        except IndexError:
            return None


def _normalize_answer(answer: ScriptedAnswer) -> ScriptedAnswer:
    return answer if isinstance(answer, str) else _to_field_dict(answer)


def _to_field_dict(answer: ScriptedAnswer) -> dict[str, object]:
    if isinstance(answer, Example):
        return Example.toDict(answer)
    if isinstance(answer, Mapping):
        return dict(answer)
    raise ConfigurationError(f"A DummyLM answer must be a dict of output fields or a str, got {answer!r}.")


def _format_with_markers(fields: Mapping[str, object]) -> str:
    sections = []
    for name, value in to_jsonable_python(fields, by_alias=True).items():
        text = value if isinstance(value, str) else to_json(value).decode()
        sections.append(f"[[ ## {name} ## ]]\n{text}\n\n")
    return "".join(sections) + "[[ ## completed ## ]]"
