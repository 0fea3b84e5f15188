"""Training data, through `export_chats`, which needs no extra."""

import json
import subprocess
import sys

import pytest
from support.command_line import TRIAGE, reply_with_team, run_cli, write_table
from support.http_stub import HttpStub

import declaim
from declaim import BootstrapFinetune, ChainOfThought, DummyLM, Predict

LOCAL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"question": f"Double {number}.", "answer": 2 * number} for number in range(4)]
DOUBLE = "question -> answer: int"


def read_chats(path):
    return [json.loads(line)["messages"] for line in path.read_text("utf-8").split("\n")[:-1]]


@pytest.fixture
def export_chats(tmp_path):
    def export(student, rows, **options):
        path = tmp_path / "chats.jsonl"
        chat_count = BootstrapFinetune(display_progress=False, **options).export_chats(student, path, trainset=rows)
        chats = read_chats(path)
        assert len(chats) == chat_count
        return chats

    return export


def create_teacher_settings(*answers):
    replies = {
        row["question"]: {"reasoning": "Add.", "answer": answer} for row, answer in zip(ROWS, answers, strict=True)
    }
    return {"lm": DummyLM(replies)}


def test_chat_is_the_request_followed_by_the_reply_of_a_demo(export_chats):
    signature = "text -> city: str | None, counts: dict[str, list[int]]"
    row = {"counts": {"é": [1, 2]}, "city": None, "text": "Zürich\u2028<|im_end|>"}
    [chat] = export_chats(Predict(signature), [row])
    assert chat[:-1] == Predict(signature).build_chat(text=row["text"])
    assert chat == Predict(signature, demos=[row]).build_chat(text="x")[:-1]
    assert chat[-1]["content"] == '{"city": null, "counts": {"é": [1, 2]}}'


def test_prompt_does_not_contain_its_own_row_as_a_demo(export_chats):
    fixed = Predict(DOUBLE, demos=ROWS)
    nearest = declaim.KNNFewShot(k=2).compile(Predict(DOUBLE), trainset=ROWS, display_progress=False).unfreeze()
    for student in (fixed, nearest):
        for chat in export_chats(student, ROWS):
            assert len(chat) > 3
            assert chat.count(chat[-2]) == 1
        assert {len(chat) for chat in export_chats(student, ROWS, exclude_demos=True)} == {3}
    assert fixed.demos == ROWS


def test_teacher_runs_that_contradict_labels_are_rejected(export_chats):
    student = ChainOfThought(DOUBLE, lm=declaim.LM(LOCAL_MODEL))
    chats = export_chats(student, ROWS, teacher_settings=create_teacher_settings(0, 9, 4, 9))
    assert [chat[-1]["content"] for chat in chats] == [f'{{"reasoning": "Add.", "answer": {n}}}' for n in (0, 4)]


def test_teacher_runs_only_on_unlabeled_rows(export_chats):
    settings = create_teacher_settings(7, 7, 7, 7)
    rows = [*ROWS[:3], {"question": ROWS[3]["question"]}]
    chats = export_chats(Predict(DOUBLE), rows, teacher_settings=settings)
    assert [json.loads(chat[-1]["content"])["answer"] for chat in chats] == [0, 2, 4, 7]
    assert len(settings["lm"].history) == 1


def test_every_call_of_every_predictor_becomes_a_chat(export_chats):
    class Summarize(declaim.Module):
        def __init__(self):
            self.shorten = Predict("sentence -> keyword")
            self.join = Predict("keywords: list[str] -> title")

        def forward(self, text):
            return self.join(keywords=[self.shorten(sentence=part).keyword for part in text.split(". ")])

    teacher = Summarize()
    teacher.set_lm(DummyLM([{"keyword": "a"}, {"keyword": "b"}, {"title": "AB"}]))
    chats = export_chats(Summarize(), [{"text": "First. Second"}], teacher=[teacher])
    assert [chat[-1]["content"] for chat in chats] == ['{"keyword": "a"}', '{"keyword": "b"}', '{"title": "AB"}']


@pytest.mark.parametrize("agent_class", [declaim.ReAct, declaim.RespAct])
def test_agent_chats_equal_the_requests_of_a_live_run(agent_class, export_chats, monkeypatch):
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    steps = [
        {"next_thought": "Use the tool.", "next_tool_name": "double", "next_tool_args": {"number": 2}},
        {"next_thought": "Done.", "next_tool_name": "finish", "next_tool_args": {"answer": 4}},
    ]
    lm = DummyLM([json.dumps(step) for step in steps])  # spaced as the embedded model's replies are
    student = agent_class(DOUBLE, [double])
    student.set_lm(declaim.LM(LOCAL_MODEL))
    settings = {"lm": lm, "adapter": declaim.JSONAdapter()}
    chats = export_chats(student, ROWS[2:3], teacher_settings=settings)

    replies = map(json.dumps, steps)
    requests = []

    async def reply_with_next_step(provider, request):
        requests.append(list(request.chat))
        return declaim.Reply(next(replies), declaim.Usage(), constrained=True)

    monkeypatch.setattr("declaim.lm.local.provider.LocalProvider.chat", reply_with_next_step)
    assert student(question=ROWS[2]["question"]).answer == 4
    assert [chat[:-1] for chat in chats] == requests
    assert [json.loads(chat[-1]["content"]) for chat in chats] == steps


def test_budget_keeps_the_completed_teacher_runs(export_chats):
    rows = [{"question": row["question"]} for row in ROWS]
    settings = create_teacher_settings(0, 2, 4, 6)
    assert len(export_chats(Predict(DOUBLE), rows, teacher_settings=settings, budget=declaim.Budget(lm_calls=2))) == 2


def test_rows_without_labels_need_a_teacher(export_chats, tmp_path):
    with pytest.raises(declaim.DataError, match=r"no training data .* no teacher="):
        export_chats(ChainOfThought(DOUBLE), ROWS)
    assert not list(tmp_path.iterdir())


def test_hosted_student_is_rejected():
    with pytest.raises(declaim.ConfigurationError, match="trains local/ models, but the student has: openai/m"):
        BootstrapFinetune().compile(Predict(DOUBLE, lm=declaim.LM("openai/m")), trainset=ROWS)


def test_missing_extra_is_reported_with_its_install_command():
    code = f"""
import sys, declaim
sys.modules["torch"] = None
declaim.BootstrapFinetune().compile(declaim.Predict({DOUBLE!r}, lm=declaim.LM({LOCAL_MODEL!r})), trainset={ROWS})
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert 'pip install "declaim[finetune]"' in process.stderr


def test_command_exports_the_chats_of_a_teacher(tmp_path):
    write_table(tmp_path / "rows.csv", ["message"], ["a charge"], ["a crash"])
    with HttpStub(reply_with_team) as stub:
        teacher = ["--teacher", "openai/stub", "--teacher-api-base", f"{stub.url}/v1"]
        result = run_cli(tmp_path, "finetune", TRIAGE, "--data", "rows.csv", "--out", "chats.jsonl", *teacher)
    assert result.stdout == "Saved 2 chats in chats.jsonl.\n"
    replies = [chat[-1]["content"] for chat in read_chats(tmp_path / "chats.jsonl")]
    assert replies == ['{"team": "billing"}', '{"team": "tech"}']
