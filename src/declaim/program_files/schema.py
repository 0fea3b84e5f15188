"""Pydantic models of the program file format. The published JSON Schema is generated from them."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from declaim.modules.classifier.state import ClassifierSpec
from declaim.program_files.errors import DocumentError, DocumentPath, format_unknown_name
from declaim.program_files.scalars import resolve_scalars

FORMAT = "declaim.program"
VERSION = 1
MAX_STEPS = 1000


def _ensure_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _get_shape_tag(value: object) -> str:
    # The brackets distinguish these tags from document keys in an error's location.
    if isinstance(value, str):
        return "<str>"
    return "<list>" if isinstance(value, list) else "<mapping>"


def _normalize_rules(rules: object) -> object:
    if isinstance(rules, dict) or not all(isinstance(rule, str) for rule in _ensure_list(rules)):
        return rules
    return {rule: rule for rule in _ensure_list(rules)}


Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=100)]
# Always loaded as a str, although an editor's YAML parser may read another scalar type.
Label = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean", "null"]})]
Labels = Annotated[list[Label], Field(min_length=1)]
NonEmptyStrings = Annotated[list[str], Field(min_length=1)]


def _resolve_embedder_options(spec: ClassifierSpec) -> ClassifierSpec:
    if spec.embedder:
        spec.embedder.options = resolve_scalars(spec.embedder.options)
    return spec


JsonData = Annotated[Any, AfterValidator(lambda value: resolve_scalars(value))]
Rules = Annotated[
    dict[str, str], BeforeValidator(_normalize_rules, json_schema_input_type=str | list[str] | dict[str, str])
]
TypeSpec = Annotated[
    Annotated[str, Tag("<str>")] | Annotated[Labels, Tag("<list>")],
    Discriminator(_get_shape_tag, custom_error_type="type", custom_error_message="Write a type or a list of labels"),
]


class _StrictSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: object) -> object:
        """Treat a key without a value as omitted, except `default` and `value`, for which null is valid."""
        if not isinstance(data, dict):
            return data
        optional_keys = {field.alias or name for name, field in cls.model_fields.items()} - {"default", "value"}
        return {key: value for key, value in data.items() if value is not None or key not in optional_keys}


class FieldSpec(_StrictSpec):
    """A field: its type, and the keywords of InputField or OutputField."""

    type: TypeSpec = "str"
    desc: str = ""
    alias: str | None = None
    default: Any = None
    gt: JsonData = None
    ge: JsonData = None
    lt: JsonData = None
    le: JsonData = None
    multiple_of: JsonData = None
    max_digits: int | None = Field(default=None, ge=0)
    decimal_places: int | None = Field(default=None, ge=0)
    min_length: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=0)
    pattern: str | None = None
    checks: Rules = {}
    asserts: Rules = {}


def _expand_field_shorthand(value: object) -> object:
    if isinstance(value, dict | FieldSpec):
        return value
    return {} if value is None else {"type": value}


FieldSpecs = dict[
    str,
    Annotated[
        FieldSpec, BeforeValidator(_expand_field_shorthand, json_schema_input_type=str | Labels | FieldSpec | None)
    ],
]


class ClassSpec(_StrictSpec):
    """A record with `fields`, an enumeration with `members`, or `labels` with their descriptions."""

    desc: str = ""
    fields: FieldSpecs = {}
    extra: Literal["ignore", "forbid"] = "ignore"
    members: dict[str, JsonData] = {}
    labels: dict[str, str | None] = {}


class SignatureSpec(_StrictSpec):
    """The instruction, inputs and outputs of a step."""

    instruction: str | None = None
    inputs: FieldSpecs = {}
    outputs: FieldSpecs = Field(min_length=1)


class SamplingOptions(_StrictSpec):
    """Sampling options. No others are allowed, because some let a provider run tools or access the network."""

    temperature: float | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], BeforeValidator(_ensure_list, json_schema_input_type=str | list[str])] = []
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ModelSpec(_StrictSpec):
    """A model as provider/name. The host must allow an `api_base`, and supplies any key."""

    model: str
    api_base: str | None = None
    model_type: Literal["chat", "responses"] | None = None
    options: SamplingOptions = SamplingOptions()


class NearestDemosSpec(_StrictSpec):
    """A pool of demos, of which each call includes the `k` nearest to its inputs."""

    k: int = Field(ge=1)
    input_names: NonEmptyStrings | None = None
    embedder: str | None = Field(None, pattern="^local/.")  # a hosted model would receive the inputs
    pool: list[dict[str, Any]]


class LearnedStateSpec(_StrictSpec):
    """The learned state of one predictor."""

    instruction: str | None = None
    tool_descriptions: dict[str, str] = {}
    demos: list[dict[str, Any]] = []
    nearest: NearestDemosSpec | None = None
    classifier: Annotated[ClassifierSpec, AfterValidator(_resolve_embedder_options)] | None = None


class ConstantSpec(_StrictSpec):
    """A constant value for an input."""

    value: Any


Sources = Annotated[NonEmptyStrings, BeforeValidator(_ensure_list, json_schema_input_type=str | NonEmptyStrings)]
Wire = Annotated[
    Annotated[Sources, Tag("<list>")] | Annotated[ConstantSpec, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict | ConstantSpec) else "<list>"),
]


class StrategySpec(_StrictSpec):
    """Run the step up to `n` times, and keep the result that the host's function `reward` scores highest."""

    n: int = Field(ge=1, le=100)
    reward: str
    threshold: float | None = None
    fail_count: int | None = Field(default=None, ge=0)


class ConfidenceConditionSpec(_StrictSpec):
    """Bounds on the confidence of a field, or on the lowest confidence among a step's outputs."""

    confidence_at_least: float | None = Field(default=None, ge=0, le=1)
    confidence_below: float | None = Field(default=None, ge=0, le=1)


Condition = Annotated[
    Annotated[Labels, BeforeValidator(_ensure_list, json_schema_input_type=Label | Labels), Tag("<list>")]
    | Annotated[ConfidenceConditionSpec, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict | ConfidenceConditionSpec) else "<list>"),
]


class _StepSettings(_StrictSpec):
    module: Literal["Predict", "ChainOfThought", "ReAct", "RespAct"] | None = None
    function: str | None = None
    signature: str
    when: dict[str, Condition] = {}
    wires: dict[str, Wire] = Field({}, alias="with")
    model: str | None = None
    options: SamplingOptions = SamplingOptions()
    adapter: Literal["json", "chat"] | None = None
    max_repairs: int = Field(default=1, ge=0, le=10)
    confidence: Annotated[JsonData, WithJsonSchema({"type": ["boolean", "integer"]})] = None
    tools: list[str] = []
    max_steps: int | None = Field(default=None, ge=1, le=1000)
    two_step: bool = False
    best_of: StrategySpec | None = None
    refine: StrategySpec | None = None


class StepSpec(LearnedStateSpec, _StepSettings):
    """A built-in `module` or a host `function`. `reason` and `extract` hold the state of a second predictor."""

    reason: LearnedStateSpec | None = None
    extract: LearnedStateSpec | None = None


class ProgramDocument(_StrictSpec):
    """A declaim program: typed steps, wired field to field."""

    model_config = ConfigDict(title="declaim program")

    format: Literal["declaim.program"]
    version: Annotated[Literal[1], BeforeValidator(lambda value: int(value))]
    name: str = Field(default="", pattern=r"^[^\x00-\x1f]*$")
    description: str = ""
    types: dict[
        Name,
        Annotated[
            Annotated[str, Tag("<str>")] | Annotated[Labels, Tag("<list>")] | Annotated[ClassSpec, Tag("<mapping>")],
            Discriminator(_get_shape_tag),
        ],
    ] = {}
    signatures: dict[Name, SignatureSpec]
    models: dict[
        str,
        Annotated[
            ModelSpec,
            BeforeValidator(
                lambda value: {"model": value} if isinstance(value, str) else value,
                json_schema_input_type=str | ModelSpec,
            ),
        ],
    ] = {}
    tools: list[str] = []
    inputs: FieldSpecs | None = None
    outputs: dict[str, Sources] = {}
    steps: dict[Name, StepSpec] = Field(min_length=1, max_length=MAX_STEPS)
    lineage: list[dict[str, JsonData]] = []


def build_json_schema() -> dict[str, Any]:
    """Build the JSON Schema of a program file."""
    schema = ProgramDocument.model_json_schema()
    for definition in (schema, *schema["$defs"].values()):
        for entry in definition["properties"].values():
            entry.pop("title", None)
            entry.pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def validate_document(data: object) -> ProgramDocument:
    """Validate the loaded YAML `data` against the format. Raises `DocumentError`."""
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        is_state = isinstance(data, dict) and "predictors" in data
        description = "saved state, which a module's own load() reads" if is_state else "not a program file"
        raise DocumentError(
            ("format",), f"this is {description}. A program starts with `format: {FORMAT}` and `version: 1`."
        )
    version = str(data.get("version") or VERSION)[:20]
    if version != str(VERSION):
        hint = "Upgrade declaim." if version.isdecimal() else f"Write `version: {VERSION}`."
        raise DocumentError(
            ("version",), f"the file has version {version}, and this declaim reads version {VERSION}. {hint}"
        )
    try:
        return ProgramDocument.model_validate(data)
    except ValidationError as error:
        # A misspelled key also causes a missing-key error; the unknown key is the more useful one to report.
        failures = error.errors(include_url=False, include_input=False)
        first = next((failure for failure in failures if failure["type"] == "extra_forbidden"), failures[0])
        raise DocumentError(first["loc"], _format_validation_error(first["type"], first["loc"], first["msg"])) from None


def _format_validation_error(error_type: str, path: DocumentPath, message: str) -> str:
    key = str(path[-1])
    if error_type == "missing":
        return f"`{key}` is missing."
    if error_type == "extra_forbidden":
        if key.startswith(("api_key", "extra_headers")):
            return "a program file cannot contain a secret or select a key. The host provides every API key."
        return format_unknown_name("key", key, _get_valid_keys(path[:-1]))
    if key == "module" and error_type == "literal_error":
        return "write Predict, ChainOfThought, ReAct or RespAct. BestOfN and Refine are the keys best_of and refine."
    if key == "[key]":
        return "a name must be a letter followed by letters, digits or underscores."
    if error_type in ("dict_type", "model_type"):
        return "expected `key: value` lines here."
    return f"{message.replace('Input should', 'this should')}."


def _get_valid_keys(path: DocumentPath) -> list[str]:
    spec_class: type[_StrictSpec] = ProgramDocument
    for key in path:
        for name, field in spec_class.model_fields.items():
            if key == (field.alias or name):
                spec_class = _find_spec_class(field.annotation) or spec_class
    return [field.alias or name for name, field in spec_class.model_fields.items()]


def _find_spec_class(annotation: object) -> type[_StrictSpec] | None:
    if not get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, _StrictSpec) else None
    return next(filter(None, map(_find_spec_class, get_args(annotation))), None)
