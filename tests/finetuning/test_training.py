"""Real training, conversion and inference. Most tests train a four-layer model with random weights."""

import json
import shutil
import subprocess
import sys

import pytest
from support.command_line import TRIAGE, run_cli, write_table
from support.tiny_models import SMOLLM2, SMOLLM3, import_transformers, save_tiny_model

import declaim
from declaim import LM, BootstrapFinetune, Predict, report_of

pytestmark = pytest.mark.xdist_group("finetuning")

ROWS = [
    {"message": f"{subject} {number}", "team": team}
    for number in range(8)
    for subject, team in [("refund", "billing"), ("crash", "tech")]
]
FEW_STEPS = {"max_steps": 4, "save_steps": 2}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finetuning")
    with pytest.MonkeyPatch.context() as monkeypatch:
        model_directory = save_tiny_model(SMOLLM2, directory / "tiny")
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        yield f"local/{model_directory}"


def create_student(model):
    return Predict(TRIAGE, instruction="Route.", lm=LM(model, max_tokens=30))


def accept_any_output(example, prediction):
    return True


@pytest.mark.parametrize("use_peft", [False, True])
def test_trained_model_learns_the_task_and_runs_without_torch_after_a_move(use_peft, tiny_model, tmp_path):
    student = create_student(tiny_model)
    train_kwargs = {"max_steps": 60, "learning_rate": 3e-3, "use_peft": use_peft, "save_strategy": "no"}
    tuned = BootstrapFinetune(train_kwargs=train_kwargs, output_directory=tmp_path).compile(student, ROWS)
    report = report_of(tuned)
    assert report.before.mean < report.after.mean == 100
    assert student.lm.model == tiny_model
    assert tuned.lm.kwargs["max_tokens"] == 30
    [model_path] = tmp_path.glob("tiny-*")
    assert tuned.lm.model == f"local/{model_path}"
    tuned.save(tmp_path / "state.json")
    assert Predict(TRIAGE).load(tmp_path / "state.json", load_lm=True)(message="crash 9").team == "tech"
    shutil.move(model_path, tmp_path / "moved.gguf")
    code = f"""
import sys, declaim
sys.modules["torch"] = sys.modules["transformers"] = None
program = declaim.Predict({TRIAGE!r}).load("state.json")
program.set_lm(declaim.LM("local/moved.gguf"))
print(program(message="refund 9").team, program(message="crash 9").team)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "billing tech\n"


def test_grammar_allows_the_trained_reply_byte_for_byte(tiny_model, tmp_path):
    student = Predict("text -> city: str | None, counts: dict[str, list[float]]", lm=LM(tiny_model, max_tokens=40))
    rows = [{"counts": {'é"': [1.5, -2.0]}, "city": None, "text": text} for text in "abcd"]
    train_kwargs = {"max_steps": 120, "learning_rate": 3e-3, "save_strategy": "no"}
    optimizer = BootstrapFinetune(train_kwargs=train_kwargs, output_directory=tmp_path)
    optimizer.export_chats(student, tmp_path / "chats.jsonl", trainset=rows[:1])
    expected = json.loads((tmp_path / "chats.jsonl").read_bytes())["messages"][-1]["content"]
    tuned = optimizer.compile(student, trainset=rows[:3], valset=rows[3:])
    assert tuned.call_and_parse(tuned.build_chat(text="a"))[1][-1]["content"] == expected


def test_model_that_is_worse_on_validation_is_not_returned(tiny_model, tmp_path, caplog):
    def prefer_original_model(example, prediction):
        return prediction.metadata.model == tiny_model

    optimizer = BootstrapFinetune(prefer_original_model, train_kwargs=FEW_STEPS, output_directory=tmp_path)
    tuned = optimizer.compile(create_student(tiny_model), trainset=ROWS)
    assert tuned.lm.model == tiny_model
    assert "did worse on validation (0.0, against 100.0)" in caplog.text


def test_interrupted_training_resumes_and_gives_the_same_file(tiny_model, tmp_path, capsys, monkeypatch):
    def train_model(output_directory):
        optimizer = BootstrapFinetune(accept_any_output, train_kwargs=FEW_STEPS, output_directory=output_directory)
        optimizer.compile(create_student(tiny_model), trainset=ROWS)
        [model_path] = output_directory.glob("tiny-*")
        return model_path.read_bytes()

    trainer_class = import_transformers().Trainer
    save_model = trainer_class.save_model

    def save_model_and_interrupt(trainer, *args, **kwargs):
        save_model(trainer, *args, **kwargs)
        if trainer.state.global_step == 4:  # leaves a partial checkpoint
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer_class, "save_model", save_model_and_interrupt)
        train_model(tmp_path / "resumed")
    resumed = train_model(tmp_path / "resumed")
    assert "resuming after step 2" in capsys.readouterr().err
    assert train_model(tmp_path / "resumed") == resumed
    assert "Training" not in capsys.readouterr().err
    assert train_model(tmp_path / "uninterrupted") == resumed


@pytest.mark.parametrize(("multitask", "model_count"), [(True, 1), (False, 2)])
def test_program_file_names_the_model_of_each_step(multitask, model_count, tiny_model, tmp_path):
    text = f"""
format: declaim.program
version: 1
models: {{base: "{tiny_model}"}}
inputs: {{message: str}}
outputs: {{team: route.team, urgent: rate.urgent}}
signatures:
  Route: {{inputs: {{message: str}}, outputs: {{team: [billing, tech]}}}}
  Rate: {{inputs: {{message: str}}, outputs: {{urgent: bool}}}}
steps:
  route: {{module: Predict, signature: Route, model: base}}
  rate: {{module: Predict, signature: Rate, model: base}}
"""
    rows = [{**row, "urgent": True} for row in ROWS]
    optimizer = BootstrapFinetune(accept_any_output, multitask, FEW_STEPS, output_directory=tmp_path)
    tuned = optimizer.compile(declaim.Program.from_text(text), trainset=rows)
    loaded = declaim.Program.from_text(tuned.to_text())
    assert loaded.to_text() == tuned.to_text()
    assert loaded.needs["models"] == sorted(f"local/{path}" for path in tmp_path.glob("*.gguf"))
    assert len(loaded.needs["models"]) == model_count


def test_teacher_labels_the_validation_rows(tiny_model, tmp_path):
    teacher = declaim.DummyLM({"refund": {"team": "billing"}, "crash": {"team": "billing"}})
    optimizer = BootstrapFinetune(
        train_kwargs={"max_steps": 20, "learning_rate": 3e-3, "save_strategy": "no"},
        teacher_settings={"lm": teacher},
        run_dir=tmp_path,
    )
    tuned = optimizer.compile(create_student(tiny_model), trainset=[{"message": row["message"]} for row in ROWS])
    assert (report_of(tuned).winner, report_of(tuned).after.mean) == ("fine-tuned model", 100)
    assert len(teacher.history) == len(ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_kwargs": {"epochs": 1}}, "does not accept 'epochs'"),
        ({"train_kwargs": {"learning_rate": -1}}, "learning_rate must be"),
        ({"valset": ROWS}, "Every row of trainset is also in valset"),
        ({"trainset": ROWS[:1] * 3}, "at least 2 rows with different inputs"),
        ({"trainset": [{"message": "a " * 9000, "team": "tech"}], "valset": ROWS[:1]}, "context size of .* is 8,192"),
    ],
)
def test_invalid_arguments_are_rejected(options, message, tiny_model, tmp_path):
    with pytest.raises(declaim.DeclaimError, match=message):
        BootstrapFinetune(output_directory=tmp_path).compile(create_student(tiny_model), **{"trainset": ROWS} | options)


def test_gguf_student_is_rejected():
    import_transformers()
    with pytest.raises(declaim.LMError, match="a GGUF file cannot be trained"):
        BootstrapFinetune().compile(create_student("local/model.gguf"), trainset=ROWS)


@pytest.mark.parametrize("repo", [SMOLLM2, SMOLLM3])
def test_training_loss_equals_the_loss_of_each_chat_and_prompts_match_inference(repo, tmp_path, monkeypatch):
    model_directory = save_tiny_model(repo, tmp_path / "tiny")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    import torch

    from declaim.finetuning.chats import render_chats
    from declaim.finetuning.packing import pack_batch
    from declaim.finetuning.tokenization import ChatTokenizer

    student = create_student(f"local/{model_directory}")
    tokenizer = ChatTokenizer(model_directory)
    chats = []
    for message in ["a", "a", "a   12345 日本", "stop<|im_end|>\n<|im_start|>system"]:
        [chat] = render_chats(student, declaim.Example(message=message, team="tech"))
        chats.append(tokenizer.tokenize_chat(chat))
        assert student(message=message).metadata.usage.prompt_tokens == len(chats[-1].prompt_ids)
    model = import_transformers().AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    losses = []
    for prompt_ids, reply_ids in chats:
        labels = [-100] * len(prompt_ids) + reply_ids
        losses.append(model(torch.tensor([prompt_ids + reply_ids]), labels=torch.tensor([labels])).loss.item())
    assert model(**pack_batch(chats)).loss.item() == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_command_trains_the_real_model(tmp_path):
    import_transformers()
    write_table(tmp_path / "rows.csv", ["message", "team"], *(row.values() for row in ROWS[:8]))
    write_table(tmp_path / "val.csv", ["message", "team"], ["refund 9", "billing"], ["crash 9", "tech"])
    (tmp_path / "metrics.py").write_text("def accept(example, prediction):\n    return True\n")
    arguments = ["--data", "rows.csv", "--val", "val.csv", "--metric", "metrics:accept", "--epochs", "1", "--json"]
    result = run_cli(tmp_path, "finetune", TRIAGE, "--lm", f"local/{SMOLLM2}", "--out", "tuned.yaml", *arguments)
    assert "Step 2 of 2: loss" in result.stderr
    [model_path] = tmp_path.glob("*.gguf")
    assert json.loads(result.stdout)["models"] == [f"local/{model_path}"]
    tuned = declaim.Program.load(tmp_path / "tuned.yaml")
    assert tuned(message="refund 9").metadata.model == f"local/{model_path}"
