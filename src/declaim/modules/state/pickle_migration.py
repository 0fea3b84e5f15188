"""Load whole-program pickles of format version 1, which hold the module paths and attribute names of version 0.1.0."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import CodeType, FunctionType
from typing import Any

import declaim
from declaim.modules.module import Module
from declaim.modules.state.pickle_format import ProgramUnpickler
from declaim.modules.state.pickle_names import resolve_stored_name
from declaim.signatures.validator import FieldSetValidator

# The stored name of each class or function whose version-1 name differs.
_STORED_NAMES = {
    "Standing": "CandidateScore",
    "Flip": "ScoreChange",
    "Spent": "BudgetUsage",
    "Options": "RequestOptions",
    "_restored": "restore_binding",
    "Failure": "ErrorRecord",
    "Exchange": "LMCallRecord",
    "Loop": "ToolLoopConfig",
    "Parameters": "ToolParameters",
    "_left_out": "get_omitted_marker",
    "as_data": "serialize_tool_value",
    "NotFinished": "RowInterruptedError",
    "ClassNumber": "ClassLabelIndex",
    "Plan": "ProgramPlan",
    "Ref": "FieldReference",
    "Wiring": "StepWiring",
    "Bare": "UnquotedScalar",
    "_from_compiled": "create_signature_class",
    "Compiled": "CompiledSignature",
    "Record": "FieldSetValidator",
    "Inputs": "InputValidator",
    "_Script": "ScriptedProvider",
    "CodeTool._run_alone": "CodeTool._run_standalone",
}

# By class name: the present name of each renamed instance attribute.
_RENAMED_ATTRIBUTES = {
    "Budget": {
        "_calls": "_lm_call_count",
        "_tokens": "_token_count",
        "_open": "_entry_count",
        "_opened_at": "_entered_at",
        "_usd": "_spent_usd",
        "_seconds": "_elapsed_seconds",
    },
    "ChainOfThought": {"_reasoned": "_full_signature"},
    "JavaScriptTool": {
        "_seconds": "_script_timeout",
        "_memory": "_max_memory_bytes",
        "_by_identifier": "_tools_by_identifier",
    },
    "FunctionModule": {"_found": "_referenced_values", "_own": "_own_modules", "_originals": "original_modules"},
    "LM": {"_link": "binding"},
    "Predict": {"_loop": "tool_loop"},
    "PredictorFunction": {"_declared": "_function_signature"},
    "StepWiring": {"needs": "dependencies"},
    "ToolLoopConfig": {"extracts": "extracts_outputs", "reuses": "reuses_results", "_dialects": "_format_cache"},
    "ToolParameters": {
        "record": "validator",
        "_declared": "_declared_schema",
        "open_ended": "allows_extra",
        "by_name": "schemas_by_name",
    },
    "_ScriptedProvider": {"table": "answers_by_substring", "identity": "cache_key_suffix"},
}

# What these modules defined is derived state, which is rebuilt after loading.
_DERIVED_STATE_MODULES = {
    "declaim.evaluation.cells",
    "declaim.modules.guard",
    "declaim.signatures.containers",
    "declaim.signatures.loose_json",
    "declaim.signatures.objects",
    "declaim.signatures.scalars",
    "declaim.signatures.schemas",
    "declaim.signatures.shapes",
    "declaim.signatures.spelling",
    "declaim.signatures.unions",
}
_FIELD_MATCH_HELPERS = {"_accepts", "_comparable", "field_of", "labels_of", "outputs_of"}


class _Discarded:
    """A placeholder that accepts any constructor arguments, state and attribute lookup."""

    def __new__(cls, *args: object) -> _Discarded:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass

    def __getattr__(self, name: str) -> type[_Discarded]:
        return _Discarded


class Version1Unpickler(ProgramUnpickler):
    """Maps version-1 names to the present classes, and updates each loaded object's attributes."""

    def load(self) -> Any:
        program = super().load()
        # The memo holds every object that was loaded.
        for value in self.memo.copy().values():
            _migrate_object(value)
        return program

    def find_class(self, module_name: str, name: str) -> Any:
        if module_name.partition(".")[0] != "declaim":
            resolved = super().find_class(module_name, name)
            if module_name.startswith("cloudpickle") and name in _FUNCTION_HOOKS:
                return _FUNCTION_HOOKS[name](resolved)
            return resolved
        if module_name in _DERIVED_STATE_MODULES or name in _FIELD_MATCH_HELPERS:
            return _Discarded
        return resolve_stored_name(_STORED_NAMES.get(name, name))

    def prepare_class(self, cls: type[Module]) -> None:
        for name in ("forward", "aforward"):
            method = vars(cls).get(name)
            if isinstance(method, FunctionType) and method.__code__.co_qualname == "guarded.<locals>.guard":
                setattr(cls, name, vars(method)["__wrapped__"])
        super().prepare_class(cls)


def _wrap_make_function(make_function: Callable[..., object]) -> Callable[..., object]:
    """Version 1 stored a `field_match()` metric as a closure. Create the present metric object instead."""

    def create_function(code: CodeType, *args: object) -> object:
        if code.co_qualname == "field_match.<locals>.field_match":
            return declaim.field_match()
        return make_function(code, *args)

    return create_function


def _wrap_function_setstate(set_state: Callable[..., object]) -> Callable[..., object]:
    def set_function_state(function: Any, state: tuple[object, Mapping[str, Any]]) -> None:
        if isinstance(function, FunctionType):
            set_state(function, state)
        else:
            (names_cell,) = state[1]["__closure__"]
            function.names = names_cell.cell_contents

    return set_function_state


_FUNCTION_HOOKS = {"_make_function": _wrap_make_function, "_function_setstate": _wrap_function_setstate}


def _set_missing_defaults(value: object) -> None:
    """Set the fields that were added to a dataclass after version 1. A slot has no class-level default."""
    if is_dataclass(value) and type(value).__module__.startswith("declaim."):
        for field in fields(value):
            if field.default is not MISSING and not hasattr(value, field.name):
                object.__setattr__(value, field.name, field.default)


def _migrate_object(value: object) -> None:
    _set_missing_defaults(value)
    if isinstance(value, FieldSetValidator):
        state = dict(vars(value))
        vars(value).clear()
        type(value).__init__(value, state["name"], list(state["fields"].values()))
    for base in type(value).__mro__:
        if base.__module__.startswith("declaim."):
            for old_name, new_name in _RENAMED_ATTRIBUTES.get(base.__name__, {}).items():
                if old_name in vars(value):
                    vars(value)[new_name] = vars(value).pop(old_name)
