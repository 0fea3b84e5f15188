import pytest

import declaim
from declaim import (
    Augmentation,
    BestOfN,
    ChainOfThought,
    DummyLM,
    OutputField,
    Predict,
    Prediction,
    Refine,
    cot,
    majority,
    predict,
)


def get_sent_text(lm, index=-1):
    return str(lm.history[index]["messages"])


def test_reasoning_comes_first_and_accepts_description():
    lm = DummyLM([{"reasoning": "3 x 4", "total": 12}])
    solve = ChainOfThought("puzzle -> total: int", rationale_field=OutputField(desc="the sums"), lm=lm)
    assert solve(puzzle="pears").toDict() == {"reasoning": "3 x 4", "total": 12}
    assert list(solve.predict.signature.output_fields) == ["reasoning", "total"]
    assert "the sums" in get_sent_text(lm)


def test_chain_of_thought_forwards_state_to_predictor():
    solve = ChainOfThought("q -> a")
    solve.demos = [{"q": "shown", "reasoning": "r", "a": "b"}]
    solve.lm = lm = DummyLM([{"reasoning": "r", "a": "b"}])
    solve.signature = solve.signature.with_instructions("Changed.")
    solve(q="x")
    assert "shown" in get_sent_text(lm) and "Changed." in get_sent_text(lm)


@pytest.mark.parametrize("thought", ["Three boxes {of} four.", {"reasoning": "Three boxes {of} four."}])
def test_two_step_reasons_in_free_text_then_answers(thought):
    lm = DummyLM([thought, {"total": "12"}])
    out = ChainOfThought("puzzle -> total: int", two_step=True, lm=lm)(puzzle="pears")
    assert out.toDict() == {"reasoning": "Three boxes {of} four.", "total": 12}
    assert "JSON" not in get_sent_text(lm, 0)
    assert "Three boxes {of} four." in get_sent_text(lm, 1)
    assert out.metadata.usage.requests == 2


def test_augmentations_compose():
    plan = Augmentation(prepend={"plan": (list[str], OutputField())})
    sure = Augmentation(append={"confidence": (float, OutputField(ge=0, le=1))})
    signature = (declaim.with_reasoning + plan + sure)("q -> a")
    assert list(signature.output_fields) == ["reasoning", "plan", "a", "confidence"]
    lm = DummyLM([{"a": "b", "confidence": 7}] * 2)
    with pytest.raises(declaim.AdapterParseError, match="confidence"):
        Predict(sure("q -> a"), lm=lm)(q="x")
    with pytest.raises(declaim.SignatureError, match="confidence"):
        sure(signature)


async def test_map_and_then_and_with_metadata():
    inner = Predict("q -> a", lm=DummyLM({"good": {"a": "12"}, "bad": {"a": "twelve"}}))
    number = inner.map(lambda out: out.a).and_then(int)
    assert number(q="good") == await number.acall(q="good") == 12
    assert number.predictors() == [inner]
    value, metadata = number.with_metadata()(q="good")
    assert (value, metadata.fields["a"].raw, metadata.usage.requests) == (12, "12", 1)

    with pytest.raises(declaim.ConversionError, match="twelve") as caught:
        inner.and_then(lambda out: int(out.a))(q="bad")
    assert not caught.value.retryable
    assert "twelve" in caught.value.raw and caught.value.usage.requests == 1


def test_and_then_propagates_user_error_subclass():
    class RudeReplyError(ValueError): ...

    def reject_reply(out):
        raise RudeReplyError

    with pytest.raises(RudeReplyError):
        Predict("q -> a", lm=DummyLM([{"a": "b"}])).and_then(reject_reply)(q="x")


def make_number_predictor(*answers):
    return Predict("q -> n: int", lm=DummyLM([{"n": answer} for answer in answers]), max_repairs=0)


def compute_reward(inputs, out):
    assert inputs == {"q": "x"}
    return out.n


def test_best_of_n_stops_at_threshold_or_returns_best():
    out = BestOfN(make_number_predictor(1, 5, 9), N=3, reward_fn=compute_reward, threshold=5)(q="x")
    assert (out.n, out.metadata.usage.requests) == (5, 2)
    assert BestOfN(make_number_predictor(1, 3, "bad", 2), N=4, reward_fn=compute_reward, threshold=5)(q="x").n == 3


@pytest.mark.parametrize("strategy", [BestOfN, Refine])
def test_error_is_raised_when_every_attempt_fails(strategy):
    with pytest.raises(declaim.AdapterParseError):
        strategy(make_number_predictor(*["bad"] * 9), N=3, reward_fn=compute_reward, threshold=5)(q="x")


def test_non_retryable_errors_are_raised_immediately():
    inner = make_number_predictor(1, 2, 3)
    with pytest.raises(ZeroDivisionError):
        BestOfN(inner, 3, lambda inputs, out: 1 / 0, 5)(q="x")
    with pytest.raises(declaim.ConfigurationError, match="None"):
        BestOfN(inner, 3, lambda inputs, out: None, 5)(q="x")
    assert len(inner.lm.history) == 2
    with pytest.raises(declaim.AdapterParseError):
        BestOfN(make_number_predictor("bad", 9), 3, compute_reward, 5, fail_count=0)(q="x")


def test_refine_passes_critic_advice_to_next_attempt():
    lm = DummyLM([{"n": 1}, {"discussion": "Too low.", "advice": {"self": "Aim higher."}}, {"n": 7}, {"n": 0}])
    inner = Predict("q -> n: int", lm=lm)
    assert Refine(inner, N=3, reward_fn=compute_reward, threshold=5)(q="x").n == 7
    assert "Aim higher." in lm.history[2]["messages"][-1]["content"]
    inner(q="x")
    assert "Aim higher." not in get_sent_text(lm)


def test_majority_votes_on_last_field_and_skips_failures():
    votes = [
        Prediction(why="a", city="Rome"),
        ValueError(),
        Prediction(why="a", city="Oslo."),
        Prediction(why="b", city="oslo"),
    ]
    assert majority(votes) is votes[2]
    assert majority(votes, field="why") is votes[0]
    assert majority(votes, normalize=None) is votes[0]
    assert majority([Prediction(n=n) for n in (15, -1.5, 1.5, 1.5)]).n == 1.5
    with pytest.raises(KeyError):
        majority([KeyError()])


@predict
def keywords(text: str, max_count: int = 3) -> list[str]:
    """Pick the key words.

    Args:
        text: an article
    """
    raise NotImplementedError


@cot
def headline(words: list[str]) -> str:
    """Write a headline."""
    raise NotImplementedError


polish = ChainOfThought("draft -> edited", name="editor")


def finish_draft(draft):
    return polish(draft=draft).edited


def write_headline(text):
    return finish_draft(headline(keywords(text)))


def make_article_lm():
    return DummyLM(lambda _: {"keywords": ["dam"], "reasoning": "r", "headline": "Dam opens", "edited": "Dam Opens"})


async def test_typed_function_becomes_predictor():
    declaim.configure(lm=(lm := make_article_lm()))
    assert keywords("The dam opened.") == await keywords.acall(text="The dam opened.", max_count=1) == ["dam"]
    assert "Pick the key words." in get_sent_text(lm) and "an article" in get_sent_text(lm)
    assert headline.with_metadata()(["dam"])[1].fields["reasoning"].raw == "r"
    with pytest.raises(declaim.InputError, match="keywords"):
        keywords()
    with pytest.raises(declaim.SignatureError, match="return annotation"):
        predict(lambda text: text)


def test_function_module_is_tuned_and_saved_by_predictor_name(tmp_path):
    declaim.configure(lm=(lm := make_article_lm()))
    program = declaim.module(write_headline)
    assert sorted(name for name, _ in program.named_predictors()) == ["editor", "headline", "keywords"]
    tuned = declaim.Params({"editor": {"instruction": "Use title case."}}).applied_to(program)
    tuned.save(tmp_path / "state.json")
    loaded = program.deepcopy().load(tmp_path / "state.json")
    for candidate, is_tuned in [(tuned, True), (loaded.deepcopy(), True), (program, False), (write_headline, False)]:
        assert candidate("The dam opened.") == "Dam Opens"
        assert ("Use title case." in get_sent_text(lm)) == is_tuned
