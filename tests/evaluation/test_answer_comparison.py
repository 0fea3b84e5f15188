"""The built-in metrics distinguish different answers, and read any kind of result."""

from collections import namedtuple
from datetime import date
from types import SimpleNamespace

import pytest

from declaim import Example, InputError, Prediction, answer_exact_match, answer_f1, field_match

DIFFERENT_ANSWERS = """
-$5|$5; 1e-5|1e5; <5|>5; A+|A-; A-|A; AB-|AB; C++|C; C#|C; 1-5|15; x+y|x-y; x-y|xy; 1:30|130; 1,2|12; 10²|102; $5|€5;
5%|5; A*|A; 5!|5; x!=y|x=y; (x+y)*z|x+y*z; [0, 1)|(0, 1); vitamin A|vitamin; A, B|B; \u22124|4; .5|5; 2*3|23
"""
EQUAL_ANSWERS = """
Paris|**Paris**; Paris|- Paris!; email|e-mail; COVID19|covid-19; USA|U.S.A.; B|(B); -4|\u22124; 1200000|1,200,000;
cat|"A cat."; A+|a+.; Beatles|`Beatles`; dont|don't
"""


@pytest.mark.parametrize(("pairs", "matches"), [(DIFFERENT_ANSWERS, False), (EQUAL_ANSWERS, True)])
def test_only_prose_punctuation_is_ignored(pairs, matches):
    for pair in pairs.split(";"):
        label, answer = pair.strip().split("|")
        assert answer_exact_match(Example(answer=label), Prediction(answer=answer)) is matches, pair


class PropertyResult:
    __slots__ = ()

    @property
    def answer(self):
        return "4"


@pytest.mark.parametrize("metric", [answer_exact_match, answer_f1, field_match(), field_match("answer")])
def test_metrics_read_attributes_of_plain_objects(metric):
    for result in (SimpleNamespace(answer="4"), PropertyResult(), namedtuple("Result", "answer note")("4", "")):
        assert float(metric(Example(answer="4"), result)) == 1
        assert float(metric(Example(answer="5"), result)) == 0
    with pytest.raises(InputError, match="reply"):
        metric(Example(answer="4"), SimpleNamespace(reply="4"))


def test_attributes_of_a_value_are_not_fields():
    assert field_match()(Example(day="2024-03-15"), date(2024, 3, 15)).score == 1
