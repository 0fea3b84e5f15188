"""Compute the probability of a value from the log probabilities of a reply's tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import exp, sqrt

from pydantic_core import to_json, to_jsonable_python

from declaim.core.messages import TokenLogprob
from declaim.modules.confidence.spans import ValueSpan

_MIN_LOGPROB = -300.0  # keeps every probability positive, so that a normalizing sum is never 0
_VALUE_END_PATTERN = re.compile(r"[ \t]*([,}\r\n]|$)")


class TokenSequence:
    """The tokens of a reply, addressed by character offset in `text`.

    Args:
        tokens: The generated tokens.
    """

    def __init__(self, tokens: Sequence[TokenLogprob]) -> None:
        self.text = "".join(token["token"] for token in tokens)
        self._tokens = tokens
        self._offsets = list(accumulate((len(token["token"]) for token in tokens), initial=0))

    def _get_token_index(self, offset: int) -> int:
        """Return the index of the first token that contributes to the character at `offset`."""
        index = bisect_right(self._offsets, offset) - 1
        while index > 0 and self._offsets[index - 1] == offset:  # the leading bytes of a multi-byte character
            index -= 1
        return index

    def compute_value_probability(self, span: ValueSpan) -> float:
        """Return the probability that the model generates the value in `span` and then ends it."""
        start, end, is_json = span
        is_quoted = is_json and self.text[start] == '"'
        if is_quoted:  # the quotes are syntax, which a grammar may have forced
            start += 1
            end -= 1
        index = self._get_token_index(start)
        logprob = 0.0
        while self._offsets[index] < end:
            logprob += self._tokens[index]["logprob"]
            index += 1
        probability = exp(min(logprob, 0.0))
        if self._offsets[index] == end and index < len(self._tokens):
            probability *= _compute_end_probability(self._tokens[index], is_quoted)
        return probability

    def compute_label_probabilities(self, span: ValueSpan, labels: Sequence[object], answer_index: int) -> list[float]:
        """Return the probability of each label, normalized over `labels`.

        The reply follows one path through the prefix tree of the labels. At each token, the probability of every
        alternative is divided equally among the labels that it leads to, and the rest follows the path. Once one
        label remains, a share that grows with the probability of not completing it is divided among all labels: a
        model that a grammar forced to complete the label probably intended another answer.

        Args:
            span: The position of the generated label.
            labels: Every label of the field.
            answer_index: The index of the generated label in `labels`.
        """
        spellings = [_spell_label(label, span.is_json or self.text[span.start] == '"') for label in labels]
        # The parser accepts a label in any case, unless case distinguishes two labels.
        normalize: Callable[[str], str] = str
        if len({spelling.lower() for spelling in spellings}) == len(spellings):
            normalize = str.lower
        spellings[answer_index] = self.text[span.start : span.end]
        token_index = self._get_token_index(span.start)
        leading_text = self.text[self._offsets[token_index] : span.start]
        # By label index: the text that must still be generated to complete the label.
        suffixes = {index: normalize(leading_text + spelling) for index, spelling in enumerate(spellings)}
        probabilities = [0.0] * len(labels)
        path_probability = 1.0
        while len(suffixes) > 1 and token_index < len(self._tokens) and self._offsets[token_index] <= span.end:
            token = self._tokens[token_index]
            token_index += 1
            token_text = normalize(token["token"])
            if not token_text:
                continue
            path_labels = _match_labels(token_text, suffixes) | {answer_index}
            path_share, shares = _divide_probability(token, path_labels, suffixes, normalize)
            for index, share in shares.items():
                probabilities[index] += path_probability * share
            path_probability *= path_share
            suffixes = {index: suffixes[index][len(token_text) :] for index in path_labels}
        # The square root, because an unusual spelling also lowers the probability of completing a correct label.
        retained_share = sqrt(self._compute_completion_probability(token_index, span.end, normalize))
        probabilities[answer_index] += path_probability * retained_share
        uniform_share = path_probability * (1 - retained_share) / len(labels)
        return [min(probability + uniform_share, 1.0) for probability in probabilities]

    def _compute_completion_probability(self, token_index: int, end: int, normalize: Callable[[str], str]) -> float:
        """Return the probability of the text from the token at `token_index` to the offset `end`."""
        probability = 1.0
        while self._offsets[token_index] < end:
            suffix = normalize(self.text[self._offsets[token_index] : end])
            (_, total), *alternatives = _list_candidates(self._tokens[token_index])
            total += sum(weight for text, weight in alternatives if text and _is_consistent(normalize(text), suffix))
            probability *= min(total, 1.0)
            token_index += 1
        return probability


def _spell_label(label: object, is_json: bool) -> str:
    value = to_jsonable_python(label)
    if isinstance(value, str) and not is_json:
        return value
    return to_json(value).decode()


def _list_candidates(token: TokenLogprob) -> list[tuple[str, float]]:
    """Return the text and the probability of the generated token, followed by those of its alternatives."""
    candidates = [token, *(candidate for candidate in token["top_logprobs"] if candidate["token"] != token["token"])]
    return [(candidate["token"], exp(min(max(candidate["logprob"], _MIN_LOGPROB), 0.0))) for candidate in candidates]


def _compute_end_probability(token: TokenLogprob, is_quoted: bool) -> float:
    """Return the total probability of the tokens that, like `token`, end the preceding value."""
    (_, total), *alternatives = _list_candidates(token)
    for text, probability in alternatives:
        if text.startswith('"') if is_quoted else _VALUE_END_PATTERN.match(text):
            total += probability
    return min(total, 1.0)


def _match_labels(text: str, suffixes: dict[int, str]) -> set[int]:
    """Return the indexes of the labels that `text` continues or completes."""
    return {index for index, suffix in suffixes.items() if _is_consistent(text, suffix)}


def _is_consistent(text: str, suffix: str) -> bool:
    """Return whether the token `text` is a prefix of `suffix`, or completes it and ends the value."""
    if suffix.startswith(text):
        return True
    return text.startswith(suffix) and _VALUE_END_PATTERN.match(text, len(suffix)) is not None


def _divide_probability(
    token: TokenLogprob, path_labels: set[int], suffixes: dict[int, str], normalize: Callable[[str], str]
) -> tuple[float, dict[int, float]]:
    """Return the share of the generated path at one token, and each label's share from the alternatives.

    Tokens that lead to no label are excluded, because some servers report probabilities before applying the grammar.
    """
    candidates = _list_candidates(token)
    (_, path_weight), *alternatives = candidates
    weights: dict[int, float] = {}
    for text, probability in alternatives:
        matches = _match_labels(normalize(text), suffixes) if text else set()
        if matches == path_labels:
            path_weight += probability
            continue
        if matches > path_labels:  # a shorter token is evidence for the labels that the generated one excludes
            matches -= path_labels
        for index in matches:
            weights[index] = weights.get(index, 0.0) + probability / len(matches)
    # A label without a listed token gets an upper bound. With 0, a label that the grammar forced would get 1.
    unlisted_labels = suffixes.keys() - path_labels - weights.keys()
    if unlisted_labels:
        listed = [probability for _, probability in candidates]
        upper_bound = min(*listed, max(1 - sum(listed), 0.0) / len(unlisted_labels))
        weights |= dict.fromkeys(unlisted_labels, upper_bound)
    total = path_weight + sum(weights.values())
    return path_weight / total, {index: weight / total for index, weight in weights.items()}
