"""The work in scaling.py that is not one call. Each function prepares a task of a splits size, and returns it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scaling_calls import (
    Chain,
    Job,
    build_chain_text,
    build_corpus_job,
    build_nested_job,
    build_wide_job,
    generate_rows,
    generate_words,
    look_up,
)

import declaim
from declaim import DummyLM, Predict, Program, Trace

Work = Callable[[], None]
TASKS: list[tuple[str, int, Callable[[int, Path], Work]]] = []


def register_task(title: str, usual_size: int, **options: Any) -> Callable[[Any], Any]:
    def register_builder(prepare_task: Any) -> Any:
        TASKS.append((title, usual_size, partial(prepare_task, **options)))
        return prepare_task

    return register_builder


def assert_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"Expected {expected!r:.300}, and got {actual!r:.300}")


def build_labeller() -> Predict:
    """A predictor whose model is right on every row with demos, and on one in seven without."""

    def answer_messages(messages: list[Any]) -> dict[str, str]:
        number = int(messages[-1]["content"].rpartition("#")[2])
        return {"answer": f"label {number % 7 if len(messages) > 2 else 0}"}

    return Predict("question -> answer", lm=DummyLM(answer_messages))


@register_task("Declare records {} deep, and call", 3, build_job=build_nested_job)
@register_task("Declare {} fields, and call", 20, build_job=build_wide_job)
def prepare_declaration(size: int, _: Path, build_job: Callable[[int], Job]) -> Work:
    def run_task() -> None:
        job = build_job(size)
        assert_equal(list(job.module(**job.inputs, lm=DummyLM([job.outputs])).keys()), list(job.outputs))

    return run_task


def build_nearest_program(size: int) -> Predict:
    return declaim.KNNFewShot(k=8).compile(build_labeller(), trainset=generate_rows(size))


@register_task("Nearest of {} demos: build, and call", 5000)
def build_pool(size: int, _: Path) -> Work:
    generate_rows(size)
    return lambda: assert_equal(build_nearest_program(size)(question="which #3").answer, "label 3")


@register_task("Nearest of {} demos: 100 new questions", 5000)
def prepare_demo_selection(size: int, _: Path) -> Work:
    program = build_nearest_program(size)
    demo_by_question = {f"{row['question']} again #1": row["question"] for row in generate_rows(size)[:: size // 100]}
    program.build_chat(question="first")
    return lambda: assert_equal(
        {text: program.build_chat(question=text)[-3]["content"] for text in demo_by_question}, demo_by_question
    )


@register_task("Nearest of {} demos: save a program file", 5000, name="saved.yaml")
@register_task("Nearest of {} demos: save state", 5000, name="saved.json")
def save_pool(size: int, directory: Path, name: str) -> Work:
    program = Program.from_module(build_nearest_program(size))

    def run_task() -> None:
        program.save(directory / name)
        assert_equal((directory / name).read_bytes().count(b"label "), size)

    return run_task


@register_task("Nearest of {} demos: load a program file", 5000, name="saved.yaml")
@register_task("Nearest of {} demos: load state", 5000, name="saved.json")
def load_pool(size: int, directory: Path, name: str) -> Work:
    program = Program.from_module(build_nearest_program(size))
    program.save(directory / name)
    load = Program.load if name.endswith(".yaml") else program.load
    return lambda: assert_equal(len(load(directory / name).steps["main"].nearest.pool), size)


def build_editor(size: int) -> Chain:
    program = Chain(size)
    program.set_lm(DummyLM(lambda messages: {"edited": "polite" if "Be kind" in messages[0]["content"] else "plain"}))
    for number, step in enumerate(program.steps):
        step.demos = [
            declaim.Example(text=generate_words(20, number + n), edited=generate_words(20, n)) for n in range(4)
        ]
    return program


@register_task("{} predictors: list", 50)
def list_predictors(size: int, _: Path) -> Work:
    program = build_editor(size)
    return lambda: assert_equal(len(program.named_predictors()), size)


@register_task("{} predictors: copy", 50)
def prepare_copy(size: int, _: Path) -> Work:
    program = build_editor(size)
    return lambda: assert_equal(program.deepcopy().steps[-1].demos, program.steps[-1].demos)


@register_task("{} predictors: save and load", 50)
def save_and_load(size: int, directory: Path) -> Work:
    program, target = build_editor(size), Chain(size)

    def run_task() -> None:
        program.save(directory / "state.json")
        assert_equal(target.load(directory / "state.json").steps[-1].demos, program.steps[-1].demos)

    return run_task


@register_task("{} predictors: call under a new overlay", 50)
def prepare_overlay(size: int, _: Path) -> Work:
    program = build_editor(size)
    params = {path: {"instruction": "Be kind."} for path, _ in program.named_predictors()}

    def run_task() -> None:
        with declaim.with_params(program, params):
            assert_equal(program(text="draft").edited, "polite")

    return run_task


@register_task("{} predictors: call under `capture`", 50)
def prepare_traced_call(size: int, _: Path) -> Work:
    program = build_editor(size)

    def run_task() -> None:
        with declaim.capture() as trace:
            program(text="draft")
        assert_equal(len(trace.spans), size + 1)

    return run_task


@register_task("{} predictors: read and write a program file", 50)
def prepare_program_file(size: int, _: Path) -> Work:
    text = build_chain_text(size)
    return lambda: assert_equal(Program.from_text(text).to_text().count("module: Predict"), size)


@register_task("ReAct of {} typed steps: replay", 20, action="replay")
@register_task("ReAct of {} typed steps: record to a file, and load", 20, action="record")
@register_task("ReAct of {} typed steps", 20, action="run")
def prepare_react(size: int, directory: Path, action: str) -> Work:
    calls = [*(("look_up", {"page": page}) for page in range(size)), ("finish", {"answer": "none"})]
    script = [
        {"next_thought": "Go on.", "next_tool_name": name, "next_tool_args": arguments} for name, arguments in calls
    ]
    lm = DummyLM(lambda messages: script[len(messages) // 2 - 1])
    agent = declaim.ReAct("question -> answer", [look_up], lm=lm, max_iters=size + 1)

    def run_task() -> None:
        assert_equal(agent(question="Which page?").trajectory[f"observation_{size - 1}"], look_up(size - 1))

    def record_run() -> None:
        with declaim.capture(directory / "run.jsonl"):
            run_task()
        assert_equal(len(Trace.load(directory / "run.jsonl").exchanges[-1].request.messages), 2 * size + 1)

    def replay_trace() -> None:
        with declaim.replay(directory / "run.jsonl") as replayed:
            run_task()
        assert_equal(replayed.served, 2 * size + 1)

    record_run()
    return {"run": run_task, "record": record_run, "replay": replay_trace}[action]


def call_on_rows(program: Predict, size: int) -> None:
    assert_equal({program(question=row["question"]).answer for row in generate_rows(size)}, {"label 0"})


@register_task("Trace of {} calls: replay", 500, action="replay")
@register_task("Trace of {} calls: write its page", 500, action="page")
@register_task("Trace of {} calls: load", 500, action="load")
@register_task("Trace of {} calls: save", 500, action="save")
@register_task("Trace of {} calls: record", 500, action="record")
def prepare_trace_action(size: int, directory: Path, action: str) -> Work:
    program, path = build_labeller(), directory / "run.jsonl"

    def record_trace() -> Trace:
        with declaim.capture() as trace:
            call_on_rows(program, size)
        assert_equal(len(trace.spans), size)
        return trace

    def save_trace() -> None:
        trace.save(path)
        assert_equal(path.read_bytes().count(b'"type":"span"'), size)

    def replay_trace() -> None:
        with declaim.replay(trace) as replayed:
            call_on_rows(program, size)
        assert_equal(replayed.served, size)

    trace = record_trace()
    save_trace()
    return {
        "record": record_trace,
        "save": save_trace,
        "load": lambda: assert_equal(len(Trace.load(path).spans), size),
        "page": lambda: assert_equal(f"#{size - 1}" in declaim.trace_page(trace), True),
        "replay": replay_trace,
    }[action]


def evaluate_rows(size: int, **options: Any) -> declaim.EvaluationResult:
    evaluate = declaim.Evaluate(
        devset=generate_rows(size), metric=declaim.answer_exact_match, display_progress=False, **options
    )
    result = evaluate(build_labeller())
    assert_equal(round(result.score), 14)
    return result


@register_task("Evaluate {} rows", 1000)
def prepare_evaluation(size: int, _: Path) -> Work:
    return partial(evaluate_rows, size)


@register_task("Report of {} rows: JSON", 1000, kind="json")
@register_task("Report of {} rows: CSV", 1000, kind="csv")
@register_task("Report of {} rows: HTML", 1000, kind="html")
def prepare_report(size: int, directory: Path, kind: str) -> Work:
    result, path = evaluate_rows(size), directory / f"report.{kind}"

    def run_task() -> None:
        getattr(result, f"save_{kind}")(path)
        assert_equal(f"#{size - 1}".encode() in path.read_bytes(), True)

    return run_task


@register_task("A module that holds {} documents: copy", 10_000, is_copied=True)
@register_task("A module that holds {} documents: list predictors", 10_000, is_copied=False)
def prepare_corpus_traversal(size: int, _: Path, is_copied: bool) -> Work:
    program = build_corpus_job(size).module
    if is_copied:
        return lambda: assert_equal(len(program.deepcopy().corpus), size)
    return lambda: assert_equal(len(program.named_predictors()), 1)


@register_task("A module that holds {} documents: evaluate 100 rows, and report", 1000)
def prepare_corpus_report(size: int, directory: Path) -> Work:
    job = build_corpus_job(size)
    job.module.set_lm(DummyLM(lambda _: job.outputs))
    devset = [job.inputs | job.outputs] * 100

    def run_task() -> None:
        result = declaim.Evaluate(devset=devset, metric=declaim.answer_exact_match, display_progress=False)(job.module)
        result.save_html(directory / "report.html")
        assert_equal([span.name for span in result.results[-1].trace.spans], ["CorpusModule", "respond"])

    return run_task


@register_task("A module that holds {} documents: `optimize`, 400 calls", 1000)
def prepare_corpus_optimization(size: int, _: Path) -> Work:
    program, data = build_corpus_job(size).module, [{**row, "answer": "here"} for row in generate_rows(300)]
    program.set_lm(DummyLM(lambda messages: {"answer": "here" if len(messages) > 2 else "there"}))
    options = {"trainset": data, "metric": declaim.answer_exact_match, "display_progress": False}

    def run_task() -> None:
        optimized = declaim.optimize(program, budget=declaim.Budget(lm_calls=400), **options)
        assert_equal(optimized(question="Where?").answer, "here")

    return run_task


@register_task("Load {} rows of CSV", 10_000)
def load_rows(size: int, directory: Path) -> Work:
    path, data = directory / "rows.csv", generate_rows(size)
    path.write_text("question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in data), "utf-8")
    return lambda: assert_equal(declaim.load_examples(path, inputs=["question"])[-1].toDict(), data[-1])


@register_task("`SIMBA` on {} rows, 1,000 calls", 1000, name="SIMBA")
@register_task("`GEPA` on {} rows, 1,000 calls", 1000, name="GEPA")
@register_task("`MIPROv2` on {} rows, 1,000 calls", 1000, name="MIPROv2")
@register_task("Random search on {} rows, 1,000 calls", 1000, name="BootstrapFewShotWithRandomSearch")
@register_task("`BootstrapFewShot` on {} rows", 1000, name="BootstrapFewShot")
@register_task("`optimize` on {} rows, 1,000 calls", 1000, name="optimize")
def prepare_optimizer(size: int, _: Path, name: str) -> Work:
    def answer_messages(messages: list[Any]) -> dict[str, Any]:
        system, last = messages[0]["content"], messages[-1]["content"]
        for field, value in proposals.items():
            if field in system:
                return value
        is_taught = len(messages) > 2 or "Count" in system
        return {"answer": f"label {int(last.rpartition('#')[2]) % 7 if is_taught else 0}"}

    proposals = {
        "proposed_instruction": {"proposed_instruction": "Count in sevens."},
        "module_advice": {"discussion": "It guessed.", "module_advice": {"self": "Count in sevens."}},
        "summary": {"summary": "Numbered questions."},
    }
    data = generate_rows(size)

    def run_task() -> None:
        options = {"metric": declaim.answer_exact_match, "budget": declaim.Budget(lm_calls=1000)}
        options |= {"trainset": data, "display_progress": False}
        if name == "GEPA":
            options |= {"auto": "light", "valset": data[:100]}
        program = Predict("question -> answer")
        with declaim.context(lm=DummyLM(answer_messages)):
            if name == "optimize":
                optimized = declaim.optimize(program, **options)
            else:
                splits = {key: options.pop(key) for key in ("trainset", "valset") if key in options}
                optimized = getattr(declaim, name)(**options).compile(program, **splits)
            assert_equal(optimized(question="which #3").answer, "label 3")

    return run_task
