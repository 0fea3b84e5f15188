"""Tokenize training chats exactly as the embedded model tokenizes a request and generates its reply."""

import secrets
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from declaim.finetuning.chats import TrainingChat
from declaim.finetuning.packing import TokenizedChat
from declaim.lm.local.convert import read_eos_token_id


class ChatTokenizer:
    """The tokenizer and the chat template of the model in `model_directory`."""

    def __init__(self, model_directory: Path) -> None:
        # AutoTokenizer replaces SmolLM2's splitting rules, so it only renders the template.
        self._template_renderer = AutoTokenizer.from_pretrained(model_directory)
        self._tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._eos_token_id = read_eos_token_id(model_directory)

    def tokenize_chat(self, chat: TrainingChat) -> TokenizedChat:
        """Return the token IDs of `chat`. Control tokens come only from the template, never from a message."""
        delimiter = secrets.token_hex(16)
        messages = [dict(message) for message in chat.messages]
        for index, message in enumerate(messages):
            if self._has_control_tokens(message["content"]):
                message["content"] = f"{delimiter}{index}{delimiter}"
        options = {"enable_thinking": False} if chat.is_constrained else {}
        prompt = self._template_renderer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )
        segments = prompt.split(delimiter)
        prompt_ids = self._encode_text(segments[0], parse_special=True)
        for message_index, template_text in zip(segments[1::2], segments[2::2], strict=True):
            prompt_ids += self._encode_text(chat.messages[int(message_index)]["content"], parse_special=False)
            prompt_ids += self._encode_text(template_text, parse_special=True)
        return TokenizedChat(prompt_ids, [*self._encode_text(chat.reply, parse_special=False), self._eos_token_id])

    def _has_control_tokens(self, text: str) -> bool:
        return self._encode_text(text, parse_special=True) != self._encode_text(text, parse_special=False)

    def _encode_text(self, text: str, *, parse_special: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = not parse_special
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
