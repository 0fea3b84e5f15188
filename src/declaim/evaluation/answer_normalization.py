"""Normalize an answer to the words that `answer_exact_match` and `answer_f1` compare.

Only the punctuation of prose is removed. Any other symbol can distinguish two answers, as in A+ and A-.
"""

import re
import unicodedata

from declaim.core.serialization import format_cell

_SUPERSCRIPT = re.compile("[⁺⁻⁰¹²³⁴-⁹]+")
_DASHES = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2212"), "-")
_MARKDOWN_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3})([^*\s][^*]*)\1(?![\w*])")
# "A" is an answer of its own in "vitamin A", "A, B" and "a + b".
_ARTICLE = re.compile(r"(?<![^\s\"'(“«])(?:an?|the)\s+(?=[^\w\s]?(?:\w\S|\d))")
_FORMULA = re.compile(r"[+*/^=<>]|[(\[]-?[\d.]+, ?-?\d")
_SYMBOL = re.compile(
    r"""
    (?P<removed>
        (?<=\d),(?=\d{3}(?!\d))                             # 1,200
      | (?<=[^\W\d])-(?=[^\W\d]{2}) | (?<=[^\W\d]{2})-(?=\w)  # e-mail, covid-19
      | (?<=\d)-(?=[^\W\d]{2})                              # 5-year
      | (?<=[^\W\d]{2}\s)-(?=\s) | ^-(?=\s+[^\W\d])           # a dash or a bullet
      | [`_]
    )
  | (?P<kept>
        [-#%‰&*/\\@′] | (?<=\d)[,:](?=\d) | (?<![^\W\d])\.(?=\d) | (?<=\d)! | !(?==)
    )
  | [^\w\s]
    """,
    re.VERBOSE,
)


def tokenize_answer(value: object) -> list[str]:
    """Return the words of `value`, without case, articles and the punctuation of prose."""
    text = format_cell(value).casefold()
    if not text.isascii():
        # NFKC alone would turn 10² into 102.
        text = unicodedata.normalize("NFKC", _SUPERSCRIPT.sub(r"^\g<0>", text)).translate(_DASHES)
    text = _MARKDOWN_EMPHASIS.sub(r"\2", text)
    significant_brackets = "()[]{}" if _FORMULA.search(text) else ""

    def replace_symbol(match: re.Match[str]) -> str:
        symbol = match[0]
        if match["removed"]:
            return ""
        if match["kept"] or symbol in significant_brackets:
            return symbol
        return "" if unicodedata.category(symbol).startswith("P") else symbol

    # An answer such as "?" must not normalize to an empty list, which would equal every other such answer.
    return _SYMBOL.sub(replace_symbol, _ARTICLE.sub("", text)).split() or text.split()
