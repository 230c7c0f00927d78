"""Validates a shaped document against the JSON Schema, and puts what it finds into plain words."""

from __future__ import annotations

from jsonschema import Draft202012Validator, ValidationError

from muster.schemas.findings import Document, Findings, KeyPath, closest, quote, spell
from muster.schemas.schema import Schema

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}
_EXAMPLES = {"provider": "provider: {type: aws, region: us-west-2}", "type": "type: aws", "run": "run: COMMAND"}


def check_constraints(document: Document, schema: Schema, findings: Findings) -> None:
    for error in Draft202012Validator(schema).iter_errors(document):
        path = tuple(error.absolute_path)
        if error.validator == "required":
            _report_missing(error, path, findings)
        elif not findings.failed(*path):
            findings.error(path, "bad_value", *_describe(error, quote(spell(path[-2:]).split(".")[-1])))


def _report_missing(error: ValidationError, path: KeyPath, findings: Findings) -> None:
    assert isinstance(error.validator_value, list) and isinstance(error.instance, dict)
    for key in error.validator_value:
        if key not in error.instance and not findings.failed(*path, key):
            fix = f"Add `{_EXAMPLES.get(key, key)}`."
            findings.error((*path, key), "missing_key", f"`{spell((*path, key))}` is missing", fix)


def _describe(error: ValidationError, name: str) -> tuple[str, str]:
    given, rule = quote(error.instance), error.validator_value
    if error.validator in _BOUNDS:
        bound = f"{_BOUNDS[str(error.validator)]} {rule}"
        return f"{name} must be {bound}, not {given}", f"Use a number that is {bound}."
    if error.validator == "enum" and isinstance(rule, list):
        choices = ", ".join(f"`{choice}`" for choice in rule)
        near = closest(str(error.instance), rule)
        guess = f"; did you mean `{near}`?" if near else ""
        return f"{given} is not supported as {name}{guess}", f"Use one of {choices}."
    if error.validator == "pattern" and isinstance(error.schema, dict):
        return f"{given} does not have the form that {name} needs", f"Write it like `{error.schema['examples'][0]}`."
    return f"{name} must not be empty", "Give it a value, or remove it."
