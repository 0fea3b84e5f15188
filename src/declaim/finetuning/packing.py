"""Pack a batch into one sequence, so that it has no padding and its common prefix is computed once.

The attention mask and the position IDs give each chat exactly the loss that it would have on its own.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import torch


class TokenizedChat(NamedTuple):
    """The token IDs of a prompt and of its reply, which ends with the end-of-sequence token."""

    prompt_ids: list[int]
    reply_ids: list[int]


def count_shared_tokens(chats: Sequence[TokenizedChat]) -> int:
    """Return the length of the prompts' common prefix, excluding the token that predicts a reply's first token."""
    columns = zip(*(chat.prompt_ids[:-1] for chat in chats), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def pack_batch(chats: Sequence[TokenizedChat]) -> dict[str, torch.Tensor]:
    """Return the arguments of a causal language model whose loss covers the replies of `chats`."""
    shared_count = count_shared_tokens(chats)
    input_ids = chats[0].prompt_ids[:shared_count]
    position_ids = list(range(shared_count))
    segment_ids = [0] * shared_count
    logit_indices: list[int] = []
    labels: list[int] = []
    for segment_id, chat in enumerate(chats, start=1):
        own_ids = chat.prompt_ids[shared_count:] + chat.reply_ids[:-1]
        input_ids += own_ids
        position_ids += range(shared_count, shared_count + len(own_ids))
        segment_ids += [segment_id] * len(own_ids)
        logit_indices += range(len(input_ids) - len(chat.reply_ids), len(input_ids))
        labels += chat.reply_ids
    segments = torch.tensor(segment_ids)
    is_visible = (segments[:, None] == segments[None, :]) | (segments[None, :] == 0)
    return {
        "input_ids": torch.tensor([input_ids]),
        "position_ids": torch.tensor([position_ids]),
        "attention_mask": is_visible.tril()[None, None],
        "logits_to_keep": torch.tensor(logit_indices),
        "labels": torch.tensor([labels]),  # enables the loss, which uses shift_labels
        "shift_labels": torch.tensor([labels]),
    }
