import io
import json
import pickle
import re
import sys
import zlib

import pytest
from support import quiz
from support.http_stub import HttpStub, make_chat_reply
from support.quiz import build_rows, configure_model, run_optimizer

import declaim
from declaim import Budget, report_of


def create_hash_predicate(seed):
    return lambda messages: zlib.crc32(f"{seed}{messages}".encode()) % 5 < 2


@pytest.mark.parametrize("seed", range(12))
def test_optimize_never_lowers_validation_score(seed):
    configure_model(
        create_hash_predicate(seed),
        lambda messages: quiz.build_proposal(messages, f"Rule {zlib.crc32(str(messages).encode())}."),
    )
    valset = build_rows(12, start=500)
    optimized = run_optimizer("optimize", valset=valset, seed=seed, budget=Budget(lm_calls=50 + 20 * seed))
    evaluate = declaim.Evaluate(devset=valset, metric=quiz.match_answer)
    assert evaluate(optimized).score >= evaluate(quiz.build_student()).score


def test_optimize_returns_original_when_all_candidates_are_worse():
    configure_model(
        lambda messages: not quiz.has_instruction_or_demo(messages) and quiz.get_item_number(messages[-1]) % 4 == 1
    )
    optimized = run_optimizer("optimize")
    assert optimized.dump_state() == quiz.build_student().dump_state()
    assert "Nothing beat the original" in str(report_of(optimized)) and report_of(optimized).within_noise


def test_optimize_prefers_shorter_prompt_and_skips_proposals_at_perfect_score():
    model = configure_model()
    optimized = run_optimizer("optimize", trainset=build_rows(100))
    assert len(quiz.get_demo_numbers(optimized.build_chat(question="item 999"))) == 4
    assert model.rollouts == model.requests


def test_balanced_demos_cover_every_label():
    model = configure_model(lambda _: False)
    run_optimizer(
        "optimize", trainset=[row for number, row in enumerate(build_rows(400)) if number % 2 == 0 or number % 40 == 1]
    )
    balanced_demos = [
        quiz.get_demo_numbers(messages) for messages in model.rollouts if len(quiz.get_demo_numbers(messages)) == 16
    ]
    assert balanced_demos and all([demo % 2 for demo in demos[:4]].count(1) == 2 for demos in balanced_demos)


def test_balanced_demos_ignore_free_text_outputs():
    model = declaim.DummyLM(lambda messages: {"note": "none", "kind": "none"})
    trainset = [{"text": f"t{n}", "note": f"n{n}", "kind": "common" if n % 10 else "rare"} for n in range(200)]
    program = declaim.Predict("text -> note, kind", lm=model)
    declaim.optimize(program, trainset=trainset, metric=lambda row, out: False, prompt_model=configure_model().lm)
    output = [str(entry["messages"]) for entry in model.history if len(entry["messages"]) == 2 + 2 * 16]
    assert output and {text.count("rare") for text in output} == {8}


def test_optimize_tries_demos_before_instructions():
    model = configure_model(lambda messages: quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"])
    optimized = run_optimizer("optimize", trainset=build_rows(100))
    first_proposal = next(index for index, messages in enumerate(model.requests) if quiz.is_proposal(messages))
    assert any(map(quiz.get_demo_numbers, model.requests[:first_proposal]))
    assert (optimized.instruction, optimized.demos, optimized.nearest) == (quiz.EFFECTIVE_INSTRUCTION, [], None)


def test_optimize_bootstraps_unlabeled_steps():
    configure_model(lambda messages: "leave out" not in str(messages) and len(messages) > 2)
    optimized = run_optimizer("optimize", declaim.ChainOfThought("question -> answer"))
    assert "bootstrapped" in report_of(optimized).winner and optimized.predict.demos[0].reasoning


def test_report_is_measured_on_held_out_rows():
    model = configure_model(lambda messages: quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"])
    report = report_of(
        run_optimizer("optimize", trainset=build_rows(200) * 2, budget=Budget(lm_calls=400), num_threads=1)
    )
    search_requests, held_out_requests = model.requests[: -2 * report.rows], model.requests[-2 * report.rows :]
    held_out = {quiz.get_item_number(messages[-1]) for messages in held_out_requests}
    seen = set(map(int, re.findall(r"item (\d+)", str(search_requests))))
    assert report.held_out and len(held_out) == report.rows == 40 and held_out.isdisjoint(seen)
    assert report.before.mean == 100 * sum(number % 2 == 0 for number in held_out) / 40
    assert report.before.low < report.before.mean < report.before.high < report.after.low < report.after.mean == 100
    assert not report.within_noise and "beyond noise, on 40 rows that the search never saw" in str(report)
    assert f"{len(model.requests)} calls" in str(report) and f"\n+{quiz.EFFECTIVE_INSTRUCTION}" in str(report)


def test_report_states_insignificant_gain_and_missing_held_out_rows():
    configure_model()
    assert "within noise, on 3 rows that the search never saw" in str(
        report_of(run_optimizer("optimize", trainset=build_rows(15)))
    )
    assert "used for selection" in str(report_of(run_optimizer("optimize", trainset=build_rows(6))))


def test_html_report_contains_plot_and_escaped_diff(tmp_path):
    markup = f"{quiz.EFFECTIVE_INSTRUCTION} <img src=x>\x1b[2J"
    configure_model(
        lambda messages: markup in messages[0]["content"], lambda messages: quiz.build_proposal(messages, markup)
    )
    report = report_of(run_optimizer("optimize", run_dir=tmp_path))
    page = (tmp_path / "report.html").read_text()
    assert 'aria-label="validation score against model calls"' in page and page.count("<circle") > len(report.history)
    assert (
        f"<ins>{quiz.EFFECTIVE_INSTRUCTION} &lt;img" in page and "<img src=x" not in page and "\x1b" not in str(report)
    )


def test_lineage_is_json_and_grows_with_each_search():
    configure_model()
    first = run_optimizer("optimize", seed=7)
    second = declaim.LabeledFewShot().compile(first, trainset=build_rows())
    one, two = json.loads(json.dumps(second.lineage))
    assert (one["optimizer"], one["seed"], one["scores"]["after"]["mean"]) == ("optimize", 7, 100)
    assert (two["optimizer"], two["spend"]["lm_calls"], two["metric"]) == ("LabeledFewShot", 0, None)
    assert len(first.lineage) == 1
    assert str(report_of(pickle.loads(pickle.dumps(first)))) == str(report_of(first))


def test_terminal_progress_shows_best_score_and_spend(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    configure_model()
    monkeypatch.setattr(sys, "stderr", Terminal())
    report = report_of(run_optimizer("optimize", display_progress=True, num_threads=1))
    output = sys.stderr.getvalue()
    assert "best 100.0" in output and f"{report.spent.lm_calls} calls" in output.partition(report.summary())[0]


def test_optimize_proposes_instructions_for_non_unit_metric_scale():
    configure_model(lambda messages: quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"])
    optimized = run_optimizer(
        "optimize", metric=lambda example, prediction: 10 if example.answer == prediction.answer else 3
    )
    assert optimized.instruction == quiz.EFFECTIVE_INSTRUCTION


def test_report_spend_matches_http_server_counts():
    model = quiz.ScriptedModel(create_hash_predicate(0))
    with HttpStub(lambda seen: make_chat_reply(json.dumps(model.build_reply(seen.json["messages"])))) as server:
        declaim.configure(lm=declaim.LM("openai/test", api_base=server.url))
        spent = report_of(run_optimizer("optimize", quiz.TwoSteps(), budget=Budget(lm_calls=120))).spent
    assert 60 < len(model.requests) == spent.lm_calls <= 120 and spent.tokens == 15 * spent.lm_calls


def test_report_states_that_stale_demos_were_removed_from_the_original():
    rows = [{"question": f"q{index}", "answer": "yes"} for index in range(6)]
    student = declaim.Predict("question -> answer", lm=declaim.DummyLM({"q": {"answer": "yes"}}))
    student.demos = [declaim.Example(question="q0", answer="no")]
    optimized = declaim.LabeledFewShot(k=0, display_progress=False).compile(student, trainset=rows)
    summary = report_of(optimized).summary()
    assert not optimized.demos
    assert "unchanged" not in summary and "contradict the labels: 1." in summary
