import codecs
import json
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support.program_files import HEADER, build_document, build_one_step_file

from declaim import DataError, DummyLM, Predict, Program

FIXTURE = Path(__file__).parents[1] / "fixtures" / "program-v1.yaml"
EXAMPLE = Path(__file__).parents[2] / "examples" / "support.yaml"


def stock(sku: str) -> int:
    return 4


BINDINGS = {"tools": [stock], "functions": {"clean": lambda text: text.strip()}}


def get_load_error(text):
    with pytest.raises(DataError) as caught:
        Program.from_text(text)
    return str(caught.value)


def test_version_1_file_loads_runs_and_round_trips():
    lm = DummyLM(
        [
            {"reasoning": "", "code": "1.10", "size": "l", "lines": [{"sku": "a"}]},
            {"next_thought": "", "next_tool_name": "stock", "next_tool_args": {"sku": "a"}},
            {"next_thought": "", "next_tool_name": "finish", "next_tool_args": {"answer": "4 left"}},
        ]
    )
    program = Program.load(FIXTURE, lm=lm, **BINDINGS)
    result = program(email=" one a ")
    assert dict(result) == {"code": "1.10", "answer": "4 left"}
    assert [item.value for item in result.metadata.tool_results] == [4]
    assert program.to_text() == FIXTURE.read_text()
    assert program.content_hash == "1f54ec989148c682c3ef352b3ba2433fe788eec95bb0157b5b6bd4b76d22b04f"


def test_published_schema_is_current_and_accepts_example_files():
    schema = json.loads(files("declaim.program_files").joinpath("program.schema.json").read_text())
    assert schema == Program.json_schema(), "write json.dumps(Program.json_schema(), indent=2) to program.schema.json"
    jsonschema.Draft202012Validator.check_schema(schema)
    for path in (FIXTURE, EXAMPLE):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(build_one_step_file(step="demoes: []")), schema)


def test_unquoted_labels_and_strings_are_preserved():
    labels = ["no", "yes", "on", "007", "1.10", "404", "1e3", "null", "true", "12:30", "2024-01-02", "0x1F", "1_000"]
    demos = ", ".join(f"{{question: {label}, answer: {label}}}" for label in labels)
    program = Program.from_text(build_one_step_file(f"answer: [{', '.join(labels)}]", f"demos: [{demos}]"))
    assert [(demo.question, demo.answer) for demo in program.steps["ask"].demos] == [(item, item) for item in labels]
    assert yaml.safe_load(program.to_text())["signatures"]["Ask"]["outputs"]["answer"] == labels


def test_unquoted_scalars_use_field_types():
    outputs = "n: int, ok: bool, note: str | None, codes: 'dict[str, list[str]]', any: Any"
    step = "demos: [{question: q, n: 7, ok: true, note: null, codes: {no: [007, 1.50]}, any: [1, no, 007]}]"
    (demo,) = Program.from_text(build_one_step_file(outputs, step)).steps["ask"].demos
    assert dict(demo.labels()) == {
        "n": 7,
        "ok": True,
        "note": None,
        "codes": {"no": ["007", "1.50"]},
        "any": [1, "no", "007"],
    }


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not a program file"),
        ("- a", "not a program file"),
        ('{"format": "declaim.state", "predictors": {}}', "saved state"),
        (build_one_step_file().replace("version: 1", "version: 2"), "line 2: version: the file has version 2"),
        (build_one_step_file().replace("version: 1\n", ""), "`version` is missing"),
        (build_one_step_file(step="signature: Ask"), "line 11: duplicate key 'signature', first at line 10"),
        (
            build_one_step_file(step="demoes: []"),
            "line 11: steps.ask.demoes: there is no key 'demoes'. Did you mean 'demos'?",
        ),
        (
            build_one_step_file("a: {type: int, gee: 1}"),
            "line 6: signatures.Ask.outputs.a.gee: there is no key 'gee'. Did you mean 'ge'",
        ),
        (build_one_step_file(step="instruction: Say: this"), "line 11: not valid YAML"),
        (build_one_step_file(step="\tinstruction: x").replace("    \t", "\t"), "Indent with spaces, not tabs"),
        (build_one_step_file().replace("version: ", "version:\xa0"), "no-break space"),
        (build_one_step_file(top="---\nother: 1"), "line 13: a second YAML document"),
        (build_one_step_file(step="instruction: !!python/object/apply:os.getcwd []"), "line 11: the tag"),
        (build_one_step_file(step="instruction: *stars"), "line 11: *stars is an undefined or recursive alias"),
        (build_one_step_file(step="demos: &self [*self]"), "line 11: *self is an undefined or recursive alias"),
        (build_one_step_file(step="instruction: Für order #42"), "line 11: ' #' starts a comment here"),
        (build_one_step_file(step="<<: {a: 1}"), "line 11: merge keys"),
        (build_one_step_file(step="instruction: {{topic}}"), "line 11: a key must be a string"),
        (
            build_one_step_file(step="max_repairs: many"),
            "line 11: steps.ask.max_repairs: this should be a valid integer",
        ),
        (build_one_step_file(step="two_step: true"), "line 11: steps.ask.two_step: a Predict step has no such key"),
        (
            build_one_step_file(step="options: {extra_body: {}}"),
            "line 11: steps.ask.options.extra_body: there is no key",
        ),
        (
            build_one_step_file(step="model: big"),
            "line 11: steps.ask.model: there is no entry under `models` called 'big'",
        ),
        (
            build_one_step_file(step="demos: [{question: a, answr: b}]"),
            "line 11: steps.ask.demos[0].answr: there is no field",
        ),
        (build_one_step_file("n: int", "demos: [{question: a, n: 3.7}]"), "line 11: steps.ask.demos[0].n:"),
        (build_one_step_file("a: Strr"), "line 6: signatures.Ask.outputs.a: The type 'Strr' is unknown"),
        (build_one_step_file("a: Path"), "The type 'Path' is unknown"),  # although this module imports Path
        (build_one_step_file("""a: '__import__("os").getcwd()'"""), "line 6: signatures.Ask.outputs.a:"),
        (build_one_step_file("a: {checks: this.__class__}"), "line 6: signatures.Ask.outputs.a.checks:"),
        (build_one_step_file("a: {ge: 1}"), "line 6: signatures.Ask.outputs.a.ge: `ge` does not apply"),
        (build_one_step_file("a: {type: int, ge: few}"), "line 6: signatures.Ask.outputs.a"),
        (build_one_step_file("a: {pattern: '('}"), "line 6: signatures.Ask.outputs.a"),
        (build_one_step_file("a: {type: int, default: x}"), "line 6: signatures.Ask.outputs.a.default:"),
        (build_one_step_file("a: [x, x]"), "the list has a duplicate label"),
        (build_one_step_file("question: str"), "line 4: signatures.Ask: Ask has two fields named 'question'"),
        (build_one_step_file(top="types: {str: [a]}"), "line 12: types.str: 'str' is a built-in type"),
        (build_one_step_file(top="types: {A: 'list[A]'}"), "line 12: types.A: this type contains itself"),
        (build_one_step_file(top="types: {A: {fields: {__base__: int}}}"), "line 12: types.A.fields.__base__:"),
        (build_one_step_file(top="types: {A: {fields: {a: {checks: this}}}}"), "line 12: types.A.fields.a.checks:"),
        (build_one_step_file(top="types: {A: {fields: {a: {alias: b}, b: int}}}"), "two fields are called 'b'"),
        (
            build_one_step_file(top="models: {m: gpt}"),
            "line 12: models.m: The model 'gpt' must have the form 'provider/name'",
        ),
    ],
)
def test_load_error_reports_line_and_cause(text, expected_message):
    assert expected_message in get_load_error(text)


def test_alias_expansion_is_limited():
    program = Program.from_text(build_one_step_file("a: &labels [x, y], b: *labels"))
    assert program.signature.fields["a"].annotation == program.signature.fields["b"].annotation
    levels = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
    assert "aliases add more than" in get_load_error(f"{HEADER}lineage:\n  - &a0 [x]\n{levels}")
    chain = "".join(f"  - &a{n + 1} [*a{n}]\n" for n in range(100))
    assert "nest more than 64" in get_load_error(f"{HEADER}lineage:\n  - &a0 [x]\n{chain}")


def test_size_and_nesting_are_limited(tmp_path):
    assert "nest more than 64" in get_load_error(HEADER + "lineage: " + "[" * 70 + "]" * 70)
    assert "nest" in get_load_error(HEADER + "lineage: " + "[" * 200_000)
    doubling = "".join(f"  T{n + 1}: tuple[T{n}, T{n}]\n" for n in range(30))
    assert "when expanded, this type has more than" in get_load_error(
        build_one_step_file(top=f"types:\n  T0: int\n{doubling}")
    )
    nesting = "".join(f"  T{n:03}: list[T{n + 1:03}]\n" for n in range(500))
    assert "levels" in get_load_error(build_one_step_file(top=f"types:\n  T500: int\n{nesting}"))
    with (large := tmp_path / "large.yaml").open("wb") as file:
        file.truncate(33 * 2**20)
    with pytest.raises(DataError, match="larger than 32 MiB"):
        Program.load(large)


@pytest.mark.parametrize(
    "encode_file",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("version: 1", "version: '1'\ndescription:").encode(),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: json.dumps(yaml.safe_load(text)).encode(),
        lambda text: text.replace("\n\n", "\n# a comment\n").replace("Size | None", "'Size|None'").encode(),
    ],
)
def test_content_hash_ignores_encoding_and_layout(tmp_path, encode_file):
    (path := tmp_path / "p.yaml").write_bytes(encode_file(FIXTURE.read_text()))
    assert Program.load(path, **BINDINGS).content_hash == Program.load(FIXTURE, **BINDINGS).content_hash


def test_content_hash_includes_demos_and_excludes_lineage():
    program = Program.from_text(build_one_step_file())
    before = program.content_hash
    program.lineage = ({"optimizer": "x"},)
    assert program.content_hash == before
    program.steps["ask"].demos = [{"question": "q", "answer": "a"}]
    assert program.content_hash != before


def test_sets_are_written_sorted():
    letters = "q, w, e, r, t, u, i, o, p"
    step = f"demos: [{{question: q, a: [{letters}], b: [{{tags: [{letters}]}}]}}]"
    program = Program.from_text(
        build_one_step_file("a: 'set[str]', b: 'list[B]'", step, "types: {B: {fields: {tags: 'set[str]'}}}")
    )
    assert program.to_text().count("[e, i, o, p, q, r, t, u, w]") == 2


def test_unreadable_file_error_reports_cause(tmp_path):
    with pytest.raises(DataError, match=r"gone\.yaml: No such file"):
        Program.load(tmp_path / "gone.yaml")
    (path := tmp_path / "p.yaml").write_bytes(build_document("name: a\ndescription: café").encode("cp1252") + b"\n")
    with pytest.raises(DataError, match="line 4: this is not UTF-8"):
        Program.load(path)


YAML_SPECIAL_STRINGS = st.sampled_from(
    [*" \n\r\t:#-'\"|>&*!~,[]{}\\\x85\u2028\ufeff\x00é😀", "no", "007", "1e3", "null", "steps:", "<<"]
)
TEXTS = st.lists(YAML_SPECIAL_STRINGS, max_size=6).map("".join) | st.text(max_size=8)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_arbitrary_strings_round_trip_through_canonical_text(instruction, question, key):
    demo = {"question": question, "answer": {key: [question, 1, 2.5, None, True]}}
    program = Program.from_module(Predict("question -> answer: dict[str, Any]", instruction=instruction, demos=[demo]))
    text = program.to_text()
    reloaded = Program.from_text(text)
    assert (reloaded.steps["main"].instruction, dict(reloaded.steps["main"].demos[0])) == (instruction, demo)
    assert reloaded.to_text() == text
    assert yaml.safe_load(text)["steps"]["main"]["demos"] == [demo]


INVALID_VALUES = st.sampled_from(
    ["", "[]", "{}", "null", "-1", "x", "[[1]]", "{a: b}", "a.b", "int", "'", "1e999", "[x, {}]"]
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, len(FIXTURE.read_text().splitlines()) - 1), INVALID_VALUES, st.booleans())
def test_corrupted_file_loads_or_reports_line(line_index, invalid_value, drop):
    lines = FIXTURE.read_text().splitlines()
    lines[line_index] = "" if drop else f"{lines[line_index].partition(':')[0]}: {invalid_value}"
    try:
        Program.from_text("\n".join(lines), **BINDINGS).to_text()
    except DataError as error:
        assert ", line " in str(error)
