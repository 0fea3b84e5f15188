"""The tasks of scaling.py that process a file of rows, a corpus or a conversation, from Python and the command line."""

import asyncio
import csv
import io
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path

import numpy as np
from scaling_calls import (
    Json,
    build_label_predictor,
    embed_texts,
    fit_classifier,
    generate_labelled_rows,
    generate_labels,
    generate_rows,
    generate_words,
)
from scaling_model import serve_model
from scaling_tasks import Work, assert_equal, register_task
from starlette.testclient import TestClient

import declaim
from declaim import DummyLM, Predict
from declaim.cli.main import main as run_cli

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.batch_kills import append_step
from support.batch_server import BatchServer

LABEL_COUNT = 20
program: declaim.Module  # what the commands load, as `scaling_rows:program`
_output_numbers = count()


def run_command(*arguments: object) -> str:
    """Run a `declaim` command in this process, and return its standard output."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        exit_code = run_cli([str(argument) for argument in arguments])
    if exit_code:
        raise AssertionError(f"The exit code was {exit_code}: {stderr.getvalue()}")
    return stdout.getvalue()


def write_csv(path: Path, rows: Sequence[Json]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def run_file(module: declaim.Module, data_path: Path, suffix: str, *options: object) -> tuple[Path, Json]:
    """Run `declaim run --data` into a new file, so that no reply is reused. Return the file and the summary."""
    global program
    program = module
    output_path = data_path.with_name(f"out-{next(_output_numbers)}{suffix}")
    arguments = ["--data", data_path, "--out", output_path, "--json", *options]
    return output_path, json.loads(run_command("run", "scaling_rows:program", *arguments))


def build_teacher(row_count: int, **options: object) -> Predict:
    """Return a predictor whose model knows the label of each generated row."""
    label_by_message = {row["message"]: row["label"] for row in generate_labelled_rows(row_count, LABEL_COUNT)}
    lm = DummyLM(lambda messages: {"label": label_by_message[messages[-1]["content"]]})
    return build_label_predictor(generate_labels(LABEL_COUNT), lm=lm, **options)


def list_messages(row_count: int) -> list[Json]:
    return [{"message": row["message"]} for row in generate_labelled_rows(row_count, LABEL_COUNT)]


@register_task("`declaim run` on {} rows, with `--min-agreement`", 2000, options=("--min-agreement", 0.95))
@register_task("`declaim run` on {} rows, with `--confidence`", 1000, options=("--confidence",))
@register_task("`declaim run` on {} rows, to .xlsx", 1000, suffix=".xlsx")
@register_task("`declaim run` on {} rows, to .csv", 1000)
def prepare_file_run(size: int, directory: Path, suffix: str = ".csv", options: Sequence[object] = ()) -> Work:
    data_path = write_csv(directory / "in.csv", list_messages(size))
    teacher = build_teacher(size)

    def run_task() -> None:
        _, summary = run_file(teacher.deepcopy(), data_path, suffix, *options)
        assert_equal((summary["rows"], summary["failed"], summary["reused"]), (size, 0, 0))

    return run_task


@register_task("`declaim view` of {} rows of .xlsx", 1000, suffix=".xlsx")
@register_task("`declaim view` of {} rows of .csv", 1000, suffix=".csv")
def prepare_view(size: int, directory: Path, suffix: str) -> Work:
    rows = list_messages(size)
    output_path, _ = run_file(build_teacher(size), write_csv(directory / "in.csv", rows), suffix)

    def run_task() -> None:
        page_path = directory / f"page-{next(_output_numbers)}.html"
        run_command("view", output_path, "--out", page_path)
        assert_equal(rows[-1]["message"] in page_path.read_text("utf-8"), True)

    return run_task


@register_task("`declaim eval` on {} rows, to a page", 1000)
def prepare_evaluation_command(size: int, directory: Path) -> Work:
    global program
    program = build_teacher(size)
    data_path = write_csv(directory / "in.csv", generate_labelled_rows(size, LABEL_COUNT))

    def run_task() -> None:
        options = ["--data", data_path, "--out", directory / f"page-{next(_output_numbers)}.html", "--json"]
        assert_equal(json.loads(run_command("eval", "scaling_rows:program", *options))["score"], 100)

    return run_task


def evaluate_labels(module: Callable[..., object], row_count: int, **options: object) -> declaim.EvaluationResult:
    rows = generate_labelled_rows(row_count, LABEL_COUNT)
    return declaim.Evaluate(devset=rows, metric=declaim.field_match(), display_progress=False)(module, **options)


@register_task("Evaluate {} rows, with confidence from 3 samples", 1000)
def prepare_calibration(size: int, _: Path) -> Work:
    teacher = build_teacher(size, confidence=3)
    return lambda: assert_equal(evaluate_labels(teacher, size).calibration.curve[-1].accuracy, 1)


@register_task("Evaluate {} rows, resumed from a run directory", 1000, is_resumed=True)
@register_task("Evaluate {} rows, into a run directory", 1000, is_resumed=False)
def prepare_run_directory(size: int, directory: Path, is_resumed: bool) -> Work:
    teacher = build_teacher(size)
    evaluate_labels(teacher, size, run_dir=directory)

    def run_task() -> None:
        run_directory = directory if is_resumed else directory / str(next(_output_numbers))
        result = evaluate_labels(teacher, size, run_dir=run_directory)
        assert_equal((result.score, result.usage.requests), (100, 0 if is_resumed else size))

    return run_task


@register_task("`declaim compare` of {} rows, to a page", 1000, is_command=True)
@register_task("`compare` of {} rows", 1000, is_command=False)
def prepare_comparison(size: int, directory: Path, is_command: bool) -> Work:
    labels = generate_labels(LABEL_COUNT)
    before = evaluate_labels(build_label_predictor(labels, lm=DummyLM(lambda _: {"label": labels[0]})), size)
    after = evaluate_labels(build_teacher(size), size)
    before.save_json(directory / "before.json")
    after.save_json(directory / "after.json")

    def compare_files() -> None:
        page_path = directory / f"page-{next(_output_numbers)}.html"
        output = run_command("compare", directory / "before.json", directory / "after.json", "--out", page_path)
        assert_equal("+95" in output, True)

    return compare_files if is_command else lambda: assert_equal("+95" in str(declaim.compare(before, after)), True)


@register_task("`optimize` of a classifier on {} rows", 1000)
def prepare_classifier_fit(size: int, _: Path) -> Work:
    *trainset, row = generate_labelled_rows(size + 2, LABEL_COUNT)
    return lambda: assert_equal(fit_classifier(trainset, LABEL_COUNT)(message=row["message"]).label, row["label"])


@register_task("A classifier of {} rows: save and load a program file", 1000)
def prepare_classifier_file(size: int, directory: Path) -> Work:
    *trainset, row = generate_labelled_rows(size + 2, LABEL_COUNT)
    fitted = declaim.Program.from_module(fit_classifier(trainset, LABEL_COUNT))

    def run_task() -> None:
        fitted.save(directory / "saved.yaml")
        assert_equal(declaim.Program.load(directory / "saved.yaml")(message=row["message"]).label, row["label"])

    return run_task


@register_task("`Distill` on {} rows", 2000)
def prepare_distillation(size: int, _: Path) -> Work:
    teacher = build_teacher(size)
    rows = list_messages(size)

    def run_task() -> None:
        distilled = declaim.Distill(min_agreement=0.95, display_progress=False).compile(teacher, trainset=rows)
        assert_equal(declaim.report_of(distilled).model_share < 0.5, True)

    return run_task


@register_task("A hosted embedder on {} texts, async", 1000, is_async=True)
@register_task("A hosted embedder on {} texts", 1000, is_async=False)
def prepare_hosted_embedding(size: int, _: Path, is_async: bool) -> Work:
    texts = [row["question"] for row in generate_rows(size)]

    def run_task() -> None:
        with serve_model() as url:
            embedder = declaim.Embedder("openai/stub", api_base=url)
            vectors = asyncio.run(embedder.acall(texts)) if is_async else embedder(texts)
        assert_equal(np.corrcoef(vectors[-1], embed_texts(texts[-1:])[0])[0, 1] > 0.999, True)

    return run_task


@register_task("An index of {} passages: build, save and load", 5000)
def prepare_index(size: int, directory: Path) -> Work:
    passages = [row["question"] for row in generate_rows(size)]
    vector_by_text = dict(zip(passages, embed_texts(passages), strict=True))

    def get_vectors(texts: list[str]) -> list[np.ndarray]:
        return [vector_by_text[text] for text in texts]

    def run_task() -> None:
        declaim.Embeddings(passages, get_vectors).save(directory / "index")
        search = declaim.Embeddings.from_saved(directory / "index", get_vectors)
        assert_equal(search(passages[-1], k=1).indices, [size - 1])

    return run_task


@register_task("A provider batch of {} rows: `declaim run`", 500, interface="command line")
@register_task("A provider batch of {} rows: `Evaluate`", 500, interface="Evaluate")
@register_task("A provider batch of {} rows: `forward_all`", 500, interface="forward_all")
def prepare_provider_batch(size: int, directory: Path, interface: str) -> Work:
    """The time includes the loopback batch API's, which runs on a thread."""
    inputs = [{"text": f"v{index}"} for index in range(size)]
    labels = [f"v{index}+" for index in range(size)]
    data_path = write_csv(directory / "in.csv", inputs)

    def run_task() -> None:
        with BatchServer(append_step) as server:
            module = Predict("text -> answer", lm=server.create_lm())
            if interface == "forward_all":
                assert_equal([result.answer for result in declaim.forward_all(module, inputs, progress=False)], labels)
            elif interface == "Evaluate":
                devset = [{**row, "answer": label} for row, label in zip(inputs, labels, strict=True)]
                evaluate = declaim.Evaluate(devset=devset, metric=declaim.field_match(), display_progress=False)
                assert_equal(evaluate(module).score, 100)
            else:
                assert_equal(run_file(module, data_path, ".csv")[1]["failed"], 0)
        assert_equal(server.job_sizes, [size])

    return run_task


@register_task("A served conversation of {} turns", 20)
def prepare_conversation(size: int, directory: Path) -> Work:
    """Each turn resends the earlier ones, so the bytes grow with the square of `size`."""
    reply = generate_words(80, 0)
    lm = DummyLM(lambda messages: {"reply": f"{len(messages) // 2} {reply}"})
    module = Predict("message, history: History -> reply", lm=lm)
    app = declaim.create_app(module, conversations=True, store=directory / "store.sqlite3")

    def run_task() -> None:
        response = {"_conversation": True}
        with TestClient(app, base_url="http://localhost") as client:
            for index in range(size):
                body = {"message": generate_words(20, index), "_conversation": response["_conversation"]}
                response = client.post("/run", json=body).json()
        assert_equal(response["reply"], f"{size} {reply}")

    return run_task


@register_task("A served run of {} approvals", 10)
def prepare_approvals(size: int, directory: Path) -> Work:
    def pay_invoice(number: int) -> str:
        """Pay an invoice."""
        return "Paid."

    def answer_messages(messages: list[Json]) -> Json:
        step_index = len(messages) // 2 - 1
        if step_index == size:
            return {"paid_count": step_index}
        return {"next_thought": "", "next_tool_name": "pay_invoice", "next_tool_args": {"number": step_index}}

    tools = [declaim.Tool(pay_invoice, needs_approval=True)]
    agent = declaim.RespAct("request -> paid_count: int", tools, max_steps=size + 1, lm=DummyLM(answer_messages))
    app = declaim.create_app(agent, store=directory / "store.sqlite3")

    def run_task() -> None:
        with TestClient(app, base_url="http://localhost") as client:
            response = client.post("/run", json={"request": "Pay all."}).json()
            for _ in range(size):
                response = client.post("/resume", json={"id": response["approval"]["id"], "approved": True}).json()
        assert_equal(response["paid_count"], size)

    return run_task
