"""Declaration of tools and tool sets."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import cloudpickle
import pytest
from pydantic import Field
from support.agents import add, get_tool_results, make_call

import declaim
from declaim import SignatureError, Tool, ToolSet

if TYPE_CHECKING:
    from sqlite3 import Row


def with_google_docstring(city: str):
    """Look up the weather.

    Args:
        city: Where to look.
    """


def with_numpy_docstring(city: str):
    """Look up the weather.

    Parameters
    ----------
    city : str
        Where to look.
    """


def with_rest_docstring(city: "str"):  # noqa: UP037 (string annotations must resolve)
    """Look up the weather.

    :param city: Where to look.
    """


def with_annotated_string(city: Annotated[str, "Where to look."]):
    """Look up the weather."""


def with_pydantic_field(city: str = Field(description="Where to look.")):
    """Look up the weather."""


@pytest.mark.parametrize(
    "func",
    [with_google_docstring, with_numpy_docstring, with_rest_docstring, with_annotated_string, with_pydantic_field],
)
def test_descriptions_come_from_function(func):
    tool = Tool(func)
    assert (tool.name, tool.desc) == (func.__name__, "Look up the weather.")
    assert tool.args == {"city": {"type": "string", "description": "Where to look."}}


def test_defaults_choices_and_bounds():
    def book(tickets: Annotated[int, Field(le=4)], /, cabin: Literal["economy", "first"] = "economy", *, note=None):
        return tickets, cabin, note

    [spec] = ToolSet([book]).specs()
    assert spec["parameters"]["required"] == ["tickets"] and Tool(book).args["cabin"]["default"] == "economy"
    valid, invalid = get_tool_results(
        [book], [make_call("book", tickets="2"), make_call("book", tickets=5, cabin="hold")]
    )
    assert valid.value == (2, "economy", None)
    assert "tickets: " in invalid.text and "cabin: " in invalid.text


def test_unknown_argument_runs_nothing():
    [result] = get_tool_results([Tool(lambda dry_run=False: "erased", "erase")], make_call("erase", preview=True))
    assert result.error == "tool_error" and "preview" in result.text


def test_partial_keywords_cannot_be_overridden():
    def balance(user: str, **options):
        return user

    tool = partial(balance, user="me")
    own, other = get_tool_results([tool], [make_call("balance"), make_call("balance", user="you")])
    assert Tool(tool).args == {} and own.value == "me" and other.error == "tool_error"


def test_methods_objects_generators_and_modules_are_tools():
    class Counter:
        def __call__(self, **extra):
            return extra

        def upto(self, n: int):
            yield from range(n)

        async def down(self, n: int):
            for number in range(n, 0, -1):
                yield number

    inner = declaim.Predict("text -> label", lm=declaim.DummyLM([{"label": "spam"}]))
    tools = [Counter(), Counter().upto, Counter().down, Tool(inner, "sort")]
    results = get_tool_results(
        tools, [make_call("Counter", k=1), make_call("upto", n=2), make_call("down", n=2), make_call("sort", text="Hi")]
    )
    assert [result.text for result in results] == ['{"k":1}', "[0,1]", "[2,1]", '{"label":"spam"}']


def test_definition_keeps_schema_and_validates_arguments():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    spec = {"name": "double", "description": "Twice n.", "parameters": schema}
    assert ToolSet([spec]).specs() == ToolSet([{"type": "function", "function": spec}]).specs() == [spec]
    valid, invalid = get_tool_results(
        [Tool.from_spec(spec, lambda n: n * 2)], [make_call("double", n="4"), make_call("double", n=0)]
    )
    assert (valid.value, invalid.error) == (8, "tool_error")


async def test_direct_call_validates_arguments_and_approval():
    assert Tool(add)(1, b=2) == await Tool(add).acall(a=1, b=2) == 3
    with pytest.raises(declaim.InputError):
        Tool(add)(a=1)
    with pytest.raises(declaim.ConfigurationError, match="requires approval"):
        Tool(add, needs_approval=True)(1, 2)
    with declaim.approving(lambda pending: True):
        assert Tool(add, needs_approval=True)(1, 2) == 3


@pytest.mark.parametrize(
    ("declare", "expected_message"),
    [
        (lambda: ToolSet([add, ToolSet([add])]), "Two tools are named 'add'"),
        (lambda: ToolSet(add), "Pass a list"),
        (lambda: ToolSet({"add": add}), "Pass a list"),
        (lambda: ToolSet(["add"]), "A tool must be callable"),
        (lambda: Tool(add, "x" * 65), "not a valid tool name"),
        (lambda: Tool(add, arg_desc={"c": "?"}), "no argument 'c'"),
    ],
)
def test_invalid_declarations_are_rejected(declare, expected_message):
    with pytest.raises(SignatureError, match=expected_message):
        declare()


def test_return_type_may_be_imported_only_for_type_checking():
    def find_row(key: int, /) -> Row:
        return [key]

    class Finder(declaim.Module):
        def forward(self, key: int) -> list[Row]:
            return [key]

    for func in (find_row, partial(find_row), Finder()):
        tool = Tool(func, "find")
        assert tool.args == {"key": {"type": "integer"}}
        assert get_tool_results([tool], make_call("find", key="7"))[0].value == [7]


def get_row_length(row: Row, /) -> int:
    return len(row)


def test_parameter_type_imported_only_for_type_checking_requires_arg_types():
    with pytest.raises(SignatureError, match=r"cannot resolve the type of 'row'.*Row"):
        Tool(get_row_length)
    tool = Tool(get_row_length, arg_types={"row": list[int]})
    assert tool([1, 2]) == cloudpickle.loads(cloudpickle.dumps(tool))([1, 2]) == 2
