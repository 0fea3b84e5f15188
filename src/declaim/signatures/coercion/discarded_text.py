"""Decides whether text around a value can be discarded.

Lenient parsing drops prose and comments. That is safe only if the text is inert: it does not replace, extend, retract
or disclaim the value. Text after a value has the last word, so it must have a recognized form, and any other text
causes a repair turn. Text before a value is superseded by it, and matters only if it disclaims the value.
"""

import re
from collections.abc import Collection
from decimal import Decimal

# Patterns are compiled on first use, because well-formed replies never need them.
_SENTENCE_BOUNDARY = r"(?<=[.!?])\s++|\n"
_WRAPPER_NAMES = r"(?:json|(?:final[_ ]?)?(?:answer|output|result|response)|solution|code|pre|tool_call)"
_WRAPPER_MARKUP = (
    rf"(?i)(?:```|~~~)[\w+-]*+|</?{_WRAPPER_NAMES}>|\[/?{_WRAPPER_NAMES}\]"
    r"|<[|｜][\w▁]{1,30}+[|｜]>|<(?:end_of_turn|eos|/s)>|\[\d{1,3}\]"
)
_COURTESY = (
    r"(?:(?:or|just|please|and) )*+(?:"
    r"(?:(?:i )?hope (?:this|that|it)|let me know|tell me if|ask me|feel free|(?:don't|do not) hesitate|see also"
    r"|is there anything|anything else|(?:would|do) you (?:like|want|need)|(?:shall|should) i|want me to"
    r"|need (?:more|any)"
    r"|if you(?:'d| would)? (?:need|have|want|like)|(?:i'm |i am )?(?:happy|glad) to|have a (?:good|great|nice)"
    r"|note: (?:the value you produce )?must)\b.*"
    r"|(?:thanks?(?: you)?(?: for [a-z ]++)?|done|end|bye|cheers|enjoy|good luck|(?:best )?regards|i\.e)\W*+)"
)
# Any other symbol next to an answer may qualify it, as `~~`, `?` and `...` do.
_NEUTRAL_PUNCTUATION = r"""(?:[\s`*_=#>|/,;:!"'“”()\[\]{}•—–-]|\.(?!\.))*+(?:\w|\Z)"""
_CONTRAST = r"\b(?:but|however|(?:al)?though|actually|wait|correction|should be)\b"
_STATEMENT_START = (
    r"(?:the|this|that|these|those|it|its|is|are|all|each|both|here|there|so|thus|therefore|because|since|as|in"
    r"|based on|according to|note|explanation|reason(?:ing)?|rationale|sources?|you can"
    r"|i(?: have|'ve)? (?:\w+ed|found|kept|left))\b"
)
_CORRECTION = (
    r"\b(?:wait|oops|sorry|apolog\w+|correct(?:ion|ed)|wrong|incorrect|mistakes?|typo|mis(?:read|count|calc|spel|took)\w*"
    r"|i meant?|scratch|ignore|disregard|retract\w*|should (?:\w+ )?(?:be|read|have)|outdated|obsolete)\b"
)
_QUALIFICATION = (
    r"\b(?:not|never|cannot|unable|but|however|(?:al)?though|except|unless|instead|rather|or|if|maybe|perhaps|might"
    r"|errors?|unknown|unsure|invalid|old|previous|real|actual|changed?|swapped|reversed|opposite|off by)\b|n't\b|\?"
)
_ELISION = (
    r"\.\.\.|…|\b(?:etc|so on|more|also|too|plus|others|another|additional|further|remaining|rest|omit\w*|missing"
    r"|truncat\w+|partial|incomplete|continue[sd]?|goes on|brevity|subset|first (?:few|\d+|two|three|five|ten))\b"
)
_FABRICATION = (
    r"\b(?:placeholders?|dummy|fictional|hypothetical\w*|illustrative|made(?: \w+)?[- ]up|as an ai|todo|tbd)\b"
)
_HYPOTHETICAL = (
    r"\b(?<!the )(?<!this )(?<!your )(?:examples?(?! of the output)|sample|mock|fake)\b"
    r"|\b(?:e\.g|for instance|illustration|guess\w*|suppose)\b|\b(?:draft|template)(?: answer| json| output)?\W*+\Z"
)
_INABILITY = (
    r"\b(?:i|we)(?:'m| am| was)? (?:\w+ly )?(?:can't|cannot|can not|couldn't|could not|unable|not able|won't|will not"
    r"|(?:don't|do not|didn't|did not) (?:have|see|know|receive)|have no|need (?:more|you))\b"
    r"|\b(?:no|nothing|not|\w+n't)\b[^.\n]{0,40}\b(?:attached|provided|supplied|shared)\b"
    r"|\bwithout (?:access|seeing)\b|\bsorry,? but\b"
)
_CONDITIONAL_LEAD_IN = (
    r"\b(?:if|once|when) (?:you|i)\b|\b(?:if|had)\b.{0,200}\bwould\b|\bi(?: would|'d) (?:reply|return|respond|answer)"
    r"|\b(?:partial|truncated|first (?:few|\d+|two|three|five|ten))\b"
    r"|\b(?:wrong|incorrect|invalid|previous|earlier)(?: \w+){0,3}\W*+\Z"
    r"|\b(?:such as|(?:looks?|something) like|format would be|not(?!:)|never|instead of)(?: this)?\W*+\Z"
)
# A sentence that continues into the answer without punctuation must present it as a result.
_UNFINISHED_SENTENCE = r"\b(?!(?:is|are|be|so|gets?|gives?|json|answer|result|output|response)\b)[a-z]++ ++\Z"
_PREDICATE = (
    r"""\b(?:is|are|was|be) (?:\w+ly )?(?:["'`*]++|(?=[A-Z])"""
    r"|(?!all|correct|complete|valid|final|above|it\b|\w+ed\b)(?=\w++\W*+\Z))(\w++)"
)
_ABSENCE = (
    r"(?:\b(?:could|did|does|do|is|was|were|are) ?)?(?:\bnot|n't) (?:\w+ly )?"
    r"(?:find|found|given|present|available|(?:mention|provide|specif|state|list|include|contain)\w*)|\bmissing\b"
)
_EMPTY_VALUE = r"\b(?:null|none|false)\b|\[\s*+\]"
_NUMBER = r"(?:(?<!\w)-)?\d++(?:,\d{3})*+(?:\.\d++)?"
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_LEAD_IN_LENGTH = 300
_MAX_TRAILER_LENGTH = 4000


def _normalize_prose(text: str, answer: str) -> str:
    """Remove markup from `text`. A statement that data is absent is removed too, if `answer` has an empty value."""
    text = re.sub(_WRAPPER_MARKUP, " ", text).replace("’", "'")
    if re.search(_ABSENCE, text) and re.search(_EMPTY_VALUE, answer, re.I):
        return re.sub(_ABSENCE, "", text)
    return text


def _split_sentences(text: str) -> list[str]:
    """Return the sentences of `text` that contain a word, without leading punctuation."""
    sentences = (re.sub(r"\A[\W_]++", "", sentence).strip() for sentence in re.split(_SENTENCE_BOUNDARY, text))
    return [sentence for sentence in sentences if sentence]


def is_correction(text: str) -> bool:
    """Return whether `text` reports a mistake."""
    return bool(re.search(_CORRECTION, text.lower()))


def is_courtesy(text: str) -> bool:
    """Return whether `text` consists of sign-offs and offers of more help."""
    text = text.replace("’", "'").lower()
    sentences = _split_sentences(text)
    if not sentences or re.search(_CONTRAST, text):
        return False
    return all(re.fullmatch(_COURTESY, sentence) for sentence in sentences)


def _has_reservation(text: str) -> bool:
    patterns = (_CORRECTION, _QUALIFICATION, _ELISION, _HYPOTHETICAL, _FABRICATION)
    return any(re.search(pattern, text.lower()) for pattern in patterns)


def is_inert_comment(comment: str, answer: str) -> bool:
    """Return whether a code comment that follows `answer` only annotates it."""
    if is_courtesy(comment):
        return True
    if answer[-1:].isdigit() and _states_other_value(comment, _find_terms(answer), (), only_at_end=False):
        return False
    return not _has_reservation(_normalize_prose(comment, answer))


def is_inert_preamble(text: str, answer: str) -> bool:
    """Return whether `text`, which precedes `answer`, presents it as the answer and not as a sample or a draft."""
    is_unfinished = re.search(_UNFINISHED_SENTENCE, text[-_LEAD_IN_LENGTH:].lower())
    text = _normalize_prose(text, answer).lower()
    ending = text[-_LEAD_IN_LENGTH:]
    if re.search(_INABILITY, text) or re.search(_FABRICATION, ending) or is_unfinished:
        return False
    lead_in = "".join(_split_sentences(ending.replace("e.g.", "e.g"))[-1:])
    if re.search(_HYPOTHETICAL, lead_in) or re.search(_CONDITIONAL_LEAD_IN, lead_in):
        return False
    # An unknown element that is still open may be a reasoning block.
    opened_tags = set(re.findall(r"(?m)^[ \t]*+<([\w:-]{1,40}+)>", text))
    return opened_tags <= set(re.findall(r"</([\w:-]{1,40}+)>", text))


def is_inert_trailer(text: str, answer: str, labels: Collection[str] = (), *, after_terminator: bool = False) -> bool:
    """Return whether each sentence of `text` is a courtesy, or a plain statement that agrees with `answer`.

    Args:
        text: The text that follows the answer.
        answer: The source text of the answer.
        labels: The lowercase labels that the answer's type allows.
        after_terminator: Whether the reply declared its answer complete before `text`. A different value then counts
            only at the end of a sentence, as in "It is 6."
    """
    text = text.strip()
    if not text:
        return True
    if len(text) > _MAX_TRAILER_LENGTH:
        return False
    text = _normalize_prose(text, answer)
    if not re.match(_NEUTRAL_PUNCTUATION, text):
        return False
    sentences = [sentence for sentence in _split_sentences(text) if not is_courtesy(sentence)]
    if not sentences:
        return True
    answer_terms = set(_find_terms(answer))
    for sentence in sentences:
        is_statement = re.match(_STATEMENT_START, sentence.lower()) or _find_terms(sentence)[0] in answer_terms
        if not is_statement or _has_reservation(sentence):
            return False
        if _states_other_value(sentence, answer_terms, labels, only_at_end=after_terminator):
            return False
    return True


def _find_terms(text: str) -> list[str | Decimal]:
    """Return the lowercase words and the numbers in `text`."""
    number_words = _NUMBER_WORDS.split()
    terms: list[str | Decimal] = []
    for number, word in re.findall(rf"({_NUMBER})|(\w++)", text.lower()):
        if number:
            terms.append(Decimal(number.replace(",", "")))
        else:
            terms.append(Decimal(number_words.index(word)) if word in number_words else word)
    return terms


def _states_other_value(
    sentence: str, answer_terms: Collection[str | Decimal], labels: Collection[str], *, only_at_end: bool
) -> bool:
    """Return whether `sentence` has a label, a final number or a predicate name that the answer does not have."""
    terms = _find_terms(sentence)
    if only_at_end:
        terms = terms[-1:]
    candidates = [term for term in terms if term in labels]
    if any(isinstance(term, Decimal) for term in answer_terms):
        candidates += [term for term in terms if isinstance(term, Decimal)][-1:]  # earlier ones are operands
    for name in re.findall(_PREDICATE, sentence):
        candidates += _find_terms(name)
    return any(candidate not in answer_terms for candidate in candidates)
