"""Save and load learned state as versioned JSON, keyed by predictor path and field name."""

import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from declaim.core.atomic_write import StrPath, write_atomically
from declaim.core.errors import ConfigurationError, DataError, InputError
from declaim.core.serialization import reject_duplicate_keys
from declaim.lm.lm import LM
from declaim.modules.classifier.state import ClassifierSpec, dump_classifier, get_classifier_embedder, load_classifier
from declaim.modules.confidence.options import validate_confidence_option
from declaim.modules.knn.demos import NearestDemos
from declaim.modules.state.demo_state import dump_demos, load_demos
from declaim.modules.state.dspy_state import convert_dspy_state, is_dspy_state
from declaim.modules.traversal import ModuleNode, named_modules, named_predictors
from declaim.signatures.annotations import format_type_name
from declaim.signatures.fields import Field, SignatureField
from declaim.signatures.signature import Signature

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike
    from declaim.modules.predict import Predict

FORMAT = "declaim.state"
VERSION = 1
MAX_REPORTED_ERRORS = 5

_logger = logging.getLogger("declaim")


class _SavedObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _SavedField(_SavedObject):
    type: str
    desc: str = ""


class _SavedNearest(_SavedObject, extra="allow"):
    pool: list[dict[str, Any]] = []


class _SavedLM(_SavedObject, extra="allow"):
    model: str


class _SavedPredictor(_SavedObject):
    instruction: str
    inputs: dict[str, _SavedField]
    outputs: dict[str, _SavedField]
    demos: list[dict[str, Any]] = []
    nearest: _SavedNearest | None = None
    classifier: ClassifierSpec | None = None
    tool_descriptions: dict[str, str] | None = None
    lm: _SavedLM | None = None
    confidence: bool | int | None = None


def dump_state(program: ModuleNode) -> dict[str, object]:
    """Return the learned state of `program` as JSON data."""
    predictors = {path: _dump_predictor(path, predictor) for path, predictor in named_predictors(program)}
    return {"format": FORMAT, "version": VERSION, "predictors": predictors}


def _dump_predictor(path: str, predictor: Predict) -> dict[str, object]:
    state: dict[str, object] = {
        "instruction": predictor.instruction,
        "inputs": {name: _dump_field(field) for name, field in predictor.signature.input_fields.items()},
        "outputs": {name: _dump_field(field) for name, field in predictor.signature.output_fields.items()},
        "demos": dump_demos(path, predictor.demo_signature, predictor.demos),
    }
    if nearest := predictor.nearest:
        state["nearest"] = {**nearest.dump_settings(), "pool": dump_demos(path, predictor.demo_signature, nearest.pool)}
    if predictor.classifier:
        state["classifier"] = dump_classifier(predictor.classifier)
    if predictor.tool_descriptions:
        state["tool_descriptions"] = dict(predictor.tool_descriptions)
    if predictor.confidence is not None:
        state["confidence"] = predictor.confidence
    if predictor.lm:
        state["lm"] = predictor.lm.dump_state()
    return state


def _dump_field(field: Field) -> dict[str, str]:
    state = {"type": format_type_name(field.annotation)}
    if field.desc:
        state["desc"] = field.desc
    return state


def load_state(program: ModuleNode, state: object, *, load_lm: bool, embedder: EmbedderLike | None) -> None:
    """Validate all of `state`, then apply it to `program`. Models are replaced only if `load_lm` is set."""
    predictors = dict(named_predictors(program))
    entries = _get_predictor_entries(state, predictors)
    unknown_paths = entries.keys() - predictors.keys()
    unsaved_paths = predictors.keys() - entries.keys()
    # DSPy and older files have no entry for a predictor in a helper object, a class attribute or a tool.
    missing_paths = unsaved_paths & {path for path, _ in named_modules(program, direct_only=True)}
    if unknown_paths or missing_paths:
        differences = [f"the program has no predictor {path!r}" for path in sorted(unknown_paths)]
        differences += [f"the state has no entry for predictor {path!r}" for path in sorted(missing_paths)]
        raise DataError(f"The saved state is for another program: {'; '.join(differences)}.")
    updates = {path: _parse_entry(path, predictors[path], entry, load_lm, embedder) for path, entry in entries.items()}
    if not is_dspy_state(state):  # DSPy saves every key of an example
        for path, entry in entries.items():
            _reject_unknown_keys(path, predictors[path].demo_signature, entry.get("demos", ()))
    if unsaved_paths:
        _logger.warning("The saved state has no entry for %s, which stay unchanged.", sorted(unsaved_paths))
    for path, attributes in updates.items():
        for name, value in attributes.items():
            setattr(predictors[path], name, value)


def _reject_unknown_keys(path: str, signature: type[Signature], demos: Iterable[Mapping[str, object]]) -> None:
    """Reject demo keys that are not fields. `save` never writes one, so it is a typo that would drop a field."""
    for index, demo in enumerate(demos):
        if unknown_keys := demo.keys() - signature.fields.keys():
            raise DataError(
                f"Demo {index} of predictor {path!r} has the key {min(unknown_keys)!r}. "
                f"Its fields are: {', '.join(signature.fields)}."
            )


def _get_predictor_entries(state: Any, predictors: Mapping[str, Predict]) -> Mapping[str, Any]:
    if is_dspy_state(state):
        return convert_dspy_state(state, predictors)
    if not isinstance(state, Mapping) or state.get("format") != FORMAT or not isinstance(state.get("predictors"), dict):
        raise DataError("This is not state saved by declaim or by DSPy.")
    version = state.get("version")
    if version != VERSION:
        hint = "Upgrade declaim" if isinstance(version, int) else "It must be an integer, without quotes"
        raise DataError(f"The state has format version {version!r}; this declaim reads version {VERSION}. {hint}.")
    entries: dict[str, object] = state["predictors"]
    return entries


def _parse_entry(
    path: str, predictor: Predict, entry: object, load_lm: bool, embedder: EmbedderLike | None
) -> dict[str, object]:
    """Validate a saved entry against `predictor`, and return the attributes to set on it."""
    try:
        saved = _SavedPredictor.model_validate(entry)
    except ValidationError as error:
        failures = error.errors()[:MAX_REPORTED_ERRORS]
        details = "; ".join(f"{'.'.join(map(str, failure['loc']))}: {failure['msg']}" for failure in failures)
        raise DataError(f"The state of predictor {path!r} is corrupt: {details}.") from None
    signature = predictor.signature
    differences = _compare_fields("input", saved.inputs, signature.input_fields)
    differences += _compare_fields("output", saved.outputs, signature.output_fields)
    if differences:
        raise DataError(f"The fields of predictor {path!r} have changed since it was saved: {'; '.join(differences)}.")
    for name, field in (saved.inputs | saved.outputs).items():
        if field.desc != signature.fields[name].desc:
            message = "Field %r of predictor %r was saved with desc=%r. The desc in the code, %r, applies."
            _logger.warning(message, name, path, field.desc, signature.fields[name].desc)
    attributes: dict[str, object] = {
        "signature": signature.with_instructions(saved.instruction),
        "demos": load_demos(path, predictor.demo_signature, saved.demos),
        "nearest": None,
        "classifier": None,
        "tool_descriptions": saved.tool_descriptions,
    }
    if saved.nearest:
        pool = load_demos(path, predictor.demo_signature, saved.nearest.pool)
        settings = saved.nearest.model_extra or {}
        current = embedder or (predictor.nearest.embedder if predictor.nearest else None)
        attributes["nearest"] = NearestDemos.from_settings(settings, pool, embedder=current, allow_remote=load_lm)
    if saved.classifier:
        current = embedder or get_classifier_embedder(predictor.classifier)
        try:
            attributes["classifier"] = load_classifier(
                saved.classifier, signature.output_fields, current, allow_remote=load_lm
            )
        except DataError as error:
            raise DataError(f"The state of predictor {path!r} cannot be loaded. {error}") from None
    if saved.confidence is not None:
        try:
            validate_confidence_option(saved.confidence, has_tools=predictor.tool_loop is not None)
        except ConfigurationError as error:
            raise DataError(f"The state of predictor {path!r} is invalid: {error}") from None
        attributes["confidence"] = saved.confidence
    if load_lm:
        attributes["lm"] = LM(**saved.lm.model_dump()) if saved.lm else None
    return attributes


def _compare_fields(role: str, saved: Mapping[str, _SavedField], current: Mapping[str, SignatureField]) -> list[str]:
    differences = [f"{role} {name!r} was removed" for name in saved if name not in current]
    for name, field in current.items():
        current_type = format_type_name(field.annotation)
        if name not in saved:
            differences.append(f"{role} {name!r} is new")
        elif saved[name].type not in (current_type, field.declared_type_name):
            differences.append(f"{role} {name!r} was {saved[name].type} and is now {current_type}")
    return differences


def save_state(program: ModuleNode, path: StrPath) -> None:
    """Write the learned state of `program` to `path`, atomically."""
    suffix = Path(path).suffix
    if suffix == ".pkl":
        raise InputError("State is saved as JSON, so name the file .json. To store code too, pass save_program=True.")
    if suffix in (".yaml", ".yml"):
        raise InputError("State is saved as JSON. To write a program file, use Program.from_module(module).save(path).")
    text = json.dumps(dump_state(program), indent=2, ensure_ascii=False) + "\n"
    write_atomically(path, text.encode(errors="backslashreplace"))  # lone surrogates round-trip as JSON escapes


def load_state_file(program: ModuleNode, path: StrPath, *, load_lm: bool, embedder: EmbedderLike | None) -> None:
    """Run `load_state` on the JSON file at `path`."""
    try:
        state = json.loads(Path(path).read_bytes(), object_pairs_hook=reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    except IsADirectoryError:
        raise DataError(
            f"{path} is a directory. Load a pickled program with declaim.load(path, allow_pickle=True)."
        ) from None
    try:
        load_state(program, state, load_lm=load_lm, embedder=embedder)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
