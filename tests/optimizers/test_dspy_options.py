"""Optimizers called as DSPy programs call them."""

import inspect

import pytest
from support import quiz
from support.quiz import build_rows, build_student, configure_model, match_answer, run_optimizer

import declaim


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "init_options", "compile_options"),
    [
        ("MIPROv2", {"verbose": False, "track_stats": True}, {"requires_permission_to_run": False}),
        ("MIPROv2", {}, {"provide_traceback": True, "seed": None, "max_labeled_demos": None, "teacher": None}),
        ("GEPA", {"track_stats": True, "use_wandb": False, "add_format_failure_as_feedback": True}, {"teacher": None}),
        ("COPRO", {"track_stats": False}, {"eval_kwargs": {"display_table": 0, "provide_traceback": True}}),
        ("SIMBA", {"num_threads": 2}, {"seed": 6793115}),
    ],
)
def test_common_dspy_options_are_accepted(name, init_options, compile_options):
    configure_model()
    optimizer = getattr(declaim, name)(metric=match_answer, **quiz.OPTIMIZERS[name], **init_options)
    assert quiz.evaluate_program(optimizer.compile(build_student(), trainset=build_rows(), **compile_options)) == 100


@pytest.mark.parametrize("option", ["verbose", "track_best_outputs", "use_wandb"])
def test_logging_option_warns_once_at_call_site(option):
    configure_model()
    with pytest.warns(UserWarning, match=f"{option} has no effect.*report_of") as caught:
        optimized = declaim.GEPA(match_answer, **{option: True}).compile(build_student(), trainset=build_rows())
    assert [warning.filename for warning in caught] == [__file__]
    assert quiz.evaluate_program(optimized) == 100


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("MIPROv2", {"requires_permission_to_run": True}, "does not prompt.*budget="),
        ("GEPA", {"gepa_kwargs": {"use_cloudpickle": True}}, "GEPA has no option 'gepa_kwargs'. Use one of: budget"),
        ("SIMBA", {"demo_input_field_maxlen": 100}, "no option 'demo_input_field_maxlen'"),
    ],
)
def test_unsupported_search_option_is_rejected(name, options, message):
    with pytest.raises(declaim.ConfigurationError, match=message):
        run_optimizer(name, **options)


def test_log_dir_sets_run_directory(tmp_path):
    configure_model()
    optimized = run_optimizer("GEPA", log_dir=tmp_path)
    assert (
        build_student().load(tmp_path / "best.json").instruction == optimized.instruction == quiz.EFFECTIVE_INSTRUCTION
    )


def test_constructor_signature_omits_compatibility_options():
    names = inspect.signature(declaim.MIPROv2).parameters
    assert "num_trials" in names and "track_stats" not in names


@pytest.mark.parametrize("provide_traceback", [False, True])
def test_rollout_failure_cause_is_logged(provide_traceback, caplog):
    configure_model()
    step = build_student()

    @declaim.module
    def run_program(question):
        return {"item 0": step}[question](question=question)

    optimized = run_optimizer(
        "BootstrapFewShot", run_program, trainset=build_rows(4), provide_traceback=provide_traceback
    )
    assert declaim.report_of(optimized).failed_rows == 3
    assert (caplog.text.count("KeyError: 'item"), "Traceback" in caplog.text) == (
        3 if provide_traceback else 1,
        provide_traceback,
    )
