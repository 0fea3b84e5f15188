"""The functions with which an `RLM`'s scripts query a model."""

from typing import Any

from declaim.core.errors import InputError, TruncatedReplyError
from declaim.core.media import Media
from declaim.core.messages import MediaPart, Message, Prefix, Request, TextPart
from declaim.lm.lm import LM
from declaim.runtime.concurrency import for_each
from declaim.tools.result_formatting import restore_media
from declaim.tools.tool import Tool

MAX_CONCURRENT_QUERIES = 8
MAX_QUERY_CHARS = 400_000


class SubLM:
    """The model queries of one episode.

    Args:
        lm: The model. None if the functions are only described.
        max_calls: The maximum number of prompts in the episode.
    """

    def __init__(self, lm: LM | None = None, max_calls: int = 0) -> None:
        self.lm = lm
        self.max_calls = max_calls
        self.call_count = 0

    def create_tools(self) -> list[Tool]:
        """Return the query functions as tools. The model's own timeouts apply to them."""
        return [Tool(function, timeout=None, repeatable=True) for function in (self.llm_query, self.llm_query_batched)]

    async def llm_query(self, prompt: str | list[Any]) -> str:
        """Send a prompt to a language model that sees nothing else, and return its reply as a str.

        Args:
            prompt: A str, or a list of str and image values.
        """
        [reply] = await self.llm_query_batched([prompt])
        return reply

    async def llm_query_batched(self, prompts: list[str | list[Any]]) -> list[str]:
        """Send several prompts concurrently, and return the list of replies. Faster than llm_query in a loop."""
        messages = [_build_message(prompt) for prompt in prompts]
        remaining_count = self.max_calls - self.call_count
        if len(messages) > remaining_count:
            raise InputError(
                f"{len(messages)} prompt(s) were given, but {remaining_count} of max_llm_calls={self.max_calls} "
                "remain, so none was sent. Use fewer prompts, or compute the result with code."
            )
        self.call_count += len(messages)
        replies = [""] * len(messages)

        async def send_message(index: int) -> None:
            assert self.lm is not None
            reply = await self.lm.send(Request(Prefix(), [messages[index]], {}))
            if reply.finish_reason == "length":
                raise TruncatedReplyError(f"The reply to prompt {index} was cut off. Ask for less.", raw=reply.text)
            self.lm.keep(reply)
            replies[index] = reply.text

        await for_each(send_message, range(len(messages)), limit=MAX_CONCURRENT_QUERIES)
        return replies


def _build_message(prompt: str | list[Any]) -> Message:
    parts: list[TextPart | MediaPart] = []
    char_count = 0
    for item in [prompt] if isinstance(prompt, str) else map(restore_media, prompt):
        if isinstance(item, Media):
            parts.append(item.as_part())
        elif isinstance(item, str):
            parts.append({"type": "text", "text": item})
            char_count += len(item)
        else:
            raise InputError(f"A prompt's items must be str or inline media values, got {type(item).__name__}.")
    if not prompt or char_count > MAX_QUERY_CHARS:
        raise InputError(f"A prompt must have 1 to {MAX_QUERY_CHARS:,} characters, got {char_count:,}.")
    return {"role": "user", "content": prompt if isinstance(prompt, str) else parts}
