"""The coercer for pydantic models, dataclasses and TypedDicts."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from declaim.signatures.coercion.containers import (
    MAX_PROBLEMS,
    AnyCoercer,
    can_wrap_answer,
    coerce_all,
    decode_mapping,
    normalize_key,
)
from declaim.signatures.coercion.lenient_json import DuplicateValues, MalformedJsonError, add_entry, parse_json
from declaim.signatures.coercion.scalars import Coercer, CoercionError, CoercionProblem, CoercionState

_STATUS_KEYS = ("status", "success", "ok")
_ENVELOPE_KEY = (
    "(?:final)?(?:result|output|response|answer|reply|data|value|field|argument|parameter|propertie|content)s?"
)
_MAX_ENVELOPE_DEPTH = 4
_MIN_KEY_SIMILARITY = 0.75


class ObjectMember(NamedTuple):
    """One field of an object type."""

    key: str  # the key that the validator expects
    coercer: Coercer
    required: bool
    alternate_keys: tuple[str, ...] = ()


def _is_envelope_key(key: object) -> bool:
    return bool(re.fullmatch(_ENVELOPE_KEY, normalize_key(key)))


def _is_json_schema(value: Mapping[str, object]) -> bool:
    properties = value.get("properties")
    if not isinstance(properties, dict) or not properties:
        return False
    keywords = {"type", "$ref", "anyOf", "oneOf", "enum", "const", "description"}
    return all(isinstance(schema, dict) and not keywords.isdisjoint(schema) for schema in properties.values())


class ObjectCoercer(Coercer):
    """Coerces to a dict of members. Unknown keys are kept if the type allows them or has a before-validator."""

    def __init__(
        self,
        members: Sequence[ObjectMember],
        *,
        allows_extra: bool = False,
        forbids_extra: bool = False,
        has_before_validator: bool = False,
    ) -> None:
        self.members = {member.key: member for member in members}
        self.keeps_extra = allows_extra or has_before_validator
        self.forbids_extra = forbids_extra
        self.has_before_validator = has_before_validator
        self.expected = f"a JSON object with the keys {', '.join(self.members)}"
        self._strict_checks = [
            (member.key, member.coercer.is_strict_safe) for member in members if member.coercer.needs_strict_check
        ]
        self.needs_strict_check = bool(self._strict_checks)
        self._by_key = {key: member for member in members for key in member.alternate_keys} | self.members
        self._by_normalized_key: dict[str, ObjectMember | None] | None = None

    def is_strict_safe(self, value: object) -> bool:
        if type(value) is not dict:
            return True
        for key, is_strict_safe in self._strict_checks:  # noqa: SIM110 - a generator would double the cost
            if key in value and not is_strict_safe(value[key]):
                return False
        return True

    def find_member(self, key: object) -> ObjectMember | None:
        """Return the member that `key` names. Case and separators are ignored if the match is unambiguous."""
        if key in self._by_key:
            return self._by_key[key]
        if self._by_normalized_key is None:
            index: dict[str, ObjectMember | None] = {}
            for known_key, member in self._by_key.items():
                normalized_key = normalize_key(known_key)
                is_unique = normalized_key and index.get(normalized_key, member) is member
                index[normalized_key] = member if is_unique else None
            self._by_normalized_key = index
        return self._by_normalized_key.get(normalize_key(key))

    def find_member_mappings(
        self, value: object, ignored_keys: Collection[str] = (), depth: int = 0
    ) -> list[Mapping[str, Any]]:
        """Return the mappings that have member keys: `value` itself, or those nested in it if it is an envelope."""
        if depth and isinstance(value, str) and value.startswith("{"):
            try:
                value = parse_json(value)
            except MalformedJsonError:
                return []
        if isinstance(value, list):
            children = value
        elif isinstance(value, DuplicateValues):
            children = value.values
        elif not isinstance(value, Mapping) or (_is_json_schema(value) and "properties" not in self.members):
            return []
        elif any(key not in ignored_keys and self.find_member(key) for key in value):
            return self._expand_envelopes(value, ignored_keys)
        else:
            keys = [key for key in value if key not in ignored_keys and can_wrap_answer(key)]
            # An object with sibling keys is more likely part of a different answer than an envelope of this one.
            has_single_key = sum(key not in _STATUS_KEYS for key in value) == 1
            children = [value[key] for key in keys if has_single_key or _is_envelope_key(key)]
        if depth >= _MAX_ENVELOPE_DEPTH:
            return []
        return [mapping for child in children for mapping in self.find_member_mappings(child, ignored_keys, depth + 1)]

    def _expand_envelopes(self, mapping: Mapping[str, Any], ignored_keys: Collection[str]) -> list[Mapping[str, Any]]:
        """Return `mapping`, which has a member key, together with its envelopes that also have one."""
        if len(mapping) == 1:
            required_keys = [key for key, member in self.members.items() if member.required]
            [inner] = mapping.values()
            if len(required_keys) > 1 and isinstance(inner, dict) and all(key in inner for key in required_keys):
                return [inner]  # the envelope has the same name as a member
        # An envelope beside the member keys may contain more members, or contradict them.
        keys = [
            key for key in mapping if key not in ignored_keys and not self.find_member(key) and _is_envelope_key(key)
        ]
        return [mapping, *(mapping[key] for key in keys if self._has_member_key(mapping[key]))]

    def _has_member_key(self, value: object) -> bool:
        return isinstance(value, dict) and any(map(self.find_member, value))

    def find_misplaced_keys(
        self, unknown_entries: Mapping[str, object], known_entries: Mapping[str, object]
    ) -> list[CoercionProblem]:
        """Return a problem for each unknown entry that could be the value of a member, so that it cannot be dropped."""
        problems: list[CoercionProblem] = []
        for unknown_key, value in unknown_entries.items():
            name = str(unknown_key)[:60]
            for key, member in self.members.items():
                if key in known_entries:
                    nested = known_entries[key]
                    if member.coercer.find_member(name) and not (isinstance(nested, dict) and name in nested):
                        problems.append(((key,), f"the key {name!r} is outside this object; move it inside"))
                elif not member.required and _could_be_member(name, value, member):
                    problems.append(((key,), f"missing, while the unknown key {name!r} is given; use the key {key!r}"))
            if len(problems) >= MAX_PROBLEMS:
                break
        return problems

    def convert_value(self, value: object, state: CoercionState) -> object:
        try:
            data = decode_mapping(self, value, state)
        except CoercionError:
            if not self.has_before_validator:
                raise
            data = value
        if not isinstance(data, Mapping | list) or (self.has_before_validator and isinstance(data, list)):
            if not self.has_before_validator and (data is None or isinstance(data, str | int | float | tuple)):
                raise self.make_error(value)
            return AnyCoercer().coerce_value(data, state)  # an instance, or input for the model's own validator
        if isinstance(data, Mapping) and (data == {} or (self.keeps_extra and not _is_json_schema(data))):
            mappings = [data]
        else:
            mappings = self.find_member_mappings(data)
        if not mappings or (isinstance(data, list) and len(data) != len(mappings)):
            if isinstance(data, Mapping) and _is_json_schema(data):
                raise CoercionError(f"this is a schema; give {self.expected} and their values")
            raise self.make_error(value)
        if mappings[0] is not data:
            state.record_coercion("envelope", self, value)
        first, *others = (self._coerce_members(mapping, state) for mapping in mappings)
        if any(other != first for other in others):
            raise CoercionError("several different objects are given; give exactly one")
        return first

    def _coerce_members(self, mapping: Mapping[str, object], state: CoercionState) -> dict[str, object]:
        known: dict[str, object] = {}
        unknown = {}
        for key, value in mapping.items():
            member = self._by_key.get(key) if state.exact or self.keeps_extra else self.find_member(key)
            if member is None:
                unknown[key] = value
                continue
            if key not in self._by_key:
                state.flags.append("key_spelling")
            add_entry(known, member.key, value)
        problems: list[CoercionProblem] = []
        if not self.has_before_validator:
            problems += [
                ((key,), "missing") for key, member in self.members.items() if member.required and key not in known
            ]
        if unknown and not self.keeps_extra:
            if state.exact or self.forbids_extra:
                problems += [((key,), "unknown key") for key in unknown]
            else:
                problems += self.find_misplaced_keys(unknown, known)
            state.flags += ["unknown_key"] * len(unknown)
            unknown = {}
        entries = [(key, self.members[key].coercer, value) for key, value in known.items()]
        entries += [(key, AnyCoercer(), value) for key, value in unknown.items()]
        try:
            values = coerce_all(entries, state)
        except CoercionError as error:
            problems += error.problems
        if problems:
            raise CoercionError(problems=problems)
        return dict(zip([*known, *unknown], values, strict=True))


def _could_be_member(key: str, value: object, member: ObjectMember) -> bool:
    """Return whether an unknown entry resembles `member` in its key, or has a value of its type."""
    if _are_similar_keys(key, member.key) or (isinstance(value, dict) and member.key in value):
        return True
    if value is None:
        return False
    state = CoercionState()
    try:
        member.coercer.coerce_value(value, state)
    except CoercionError:
        return False
    return {"unquoted_text", "number_as_text"}.isdisjoint(state.flags)  # any number converts to str


def _are_similar_keys(unknown_key: str, key: str) -> bool:
    from difflib import SequenceMatcher

    unknown_words = _split_words(unknown_key)
    words = _split_words(key)
    if unknown_words and words and (unknown_words <= words or words <= unknown_words):
        return True
    matcher = SequenceMatcher(None, normalize_key(unknown_key), normalize_key(key))
    return matcher.quick_ratio() >= _MIN_KEY_SIMILARITY and matcher.ratio() >= _MIN_KEY_SIMILARITY


def _split_words(key: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()))
