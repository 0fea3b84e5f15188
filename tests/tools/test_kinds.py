"""Tools from modules, with nested types, implicit optionals and unusual results."""

import itertools

import jsonschema
import pytest
from pydantic import BaseModel, Field
from support.agents import add, get_tool_results, make_call

import declaim
from declaim import Tool


class Location(BaseModel):
    city: str


class Tree(BaseModel):
    location: Location
    children: list[Tree] = []


class Lookup(declaim.Module):
    def forward(self, query: str, k: int = 3):
        """Find passages.

        Args:
            k: How many.
        """
        return [query] * k


def test_module_arguments_come_from_forward():
    for module in (Lookup(), declaim.BestOfN(Lookup(), 1, lambda inputs, prediction: 1, 1)):
        tool = Tool(module, "lookup")
        assert (tool.desc, tool.arg_desc) == ("Find passages.", {"k": "How many."})
        assert (tool.arg_types, tool.has_kwargs) == ({"query": str, "k": int}, False)
    found, rejected = get_tool_results(
        [Lookup()], [make_call("Lookup", query="a", k="2"), make_call("Lookup", query="a", lm="x")]
    )
    assert found.value == ["a", "a"] and "InvalidArguments" in rejected.text


def test_predictor_arguments_accept_descriptions():
    assert Tool(declaim.Predict("text -> label"), arg_desc={"text": "An email."}).arg_desc == {"text": "An email."}


def test_argument_schemas_are_self_contained():
    def visit(location: Location, tree: Tree): ...

    args = Tool(visit).args
    assert args["location"]["properties"] == {"city": {"type": "string"}} and "$defs" not in args["location"]
    is_valid = jsonschema.Draft202012Validator(args["tree"]).is_valid
    leaf = {"location": {"city": "Lima"}}
    assert is_valid({**leaf, "children": [leaf]}) and not is_valid({**leaf, "children": [{}]})


def test_none_default_can_be_passed():
    def find(limit: int = None):  # noqa: RUF013
        return [limit]

    assert get_tool_results([find], make_call("find", limit=None))[0].value == [None]


def test_original_name_takes_precedence_over_namespace_match():
    tools = [Tool(lambda: "note", "notes.read"), Tool(lambda: "file", "read")]
    assert get_tool_results(tools, make_call("notes.read"))[0].value == "note"


def test_unsupported_declarations_are_rejected():
    with pytest.raises(declaim.SignatureError, match=r"\*numbers"):
        Tool(lambda *numbers: sum(numbers))
    with pytest.raises(declaim.ConfigurationError, match="approving"):
        Tool(add, needs_approval=lambda call: False)


def test_truncated_generator_ends_with_notice():
    infinite = Tool(lambda: itertools.count(), max_result_chars=2)
    assert infinite() == [0, 1, "[Cut off: these are the first 2 items.]"]
    assert Tool(lambda: iter("ab"), max_result_chars=2)() == ["a", "b"]


def test_media_are_not_sent_as_base64():
    image = declaim.Image("data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB")
    [result] = get_tool_results([Tool(lambda: {"chart": image}, "plot")], make_call("plot"))
    assert result.value == {"chart": image} and result.text == '{"chart":"<image 1>"}'
    assert result.media == (image.as_part(),)


def test_exception_with_failing_str_becomes_observation():
    class UnprintableError(Exception):
        def __str__(self):
            return self.detail

    def fail():
        raise UnprintableError

    assert get_tool_results([fail], make_call("fail"))[0].text == "Error (tool_error): UnprintableError"


class Payment(BaseModel):
    to: str
    cents: int = Field(exclude=True)


def test_calls_differing_in_excluded_field_are_distinct():
    def pay(payment: Payment):
        return payment.cents

    approved_arguments = []
    calls = [make_call("pay", payment={"to": "a", "cents": cents}) for cents in (5, 6)]
    with declaim.approving(lambda call: not approved_arguments.append(call["arguments"])):
        results = get_tool_results([Tool(pay, needs_approval=True)], *calls, agent_name="RespAct")
    assert [result.value for result in results] == [5, 6]
    assert [arguments["payment"]["cents"] for arguments in approved_arguments] == [5, 6]


def test_numpy_result_is_sent_as_json():
    numpy = pytest.importorskip("numpy")
    [result] = get_tool_results([Tool(lambda: {"ids": numpy.array([1, 2])}, "find")], make_call("find"))
    assert result.text == '{"ids":[1,2]}'
