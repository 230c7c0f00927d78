"""IAM's decision on one request, from identity policies. Pure."""

import operator
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    action: str
    resource: str
    context: dict = field(default_factory=dict)  # condition key to a value or a list of values


def denial(policies, request):
    """Why the policies refuse the request, or None if they allow it."""
    context = {key.lower(): _listed(value) for key, value in request.context.items() if value not in (None, [])}
    statements = [statement for policy in policies for statement in _listed(policy.get("Statement", []))]
    for_action = [s for s in statements if _covers(s, "Action", lambda p: like(p.lower(), request.action.lower()))]
    for_resource = [s for s in for_action if _covers(s, "Resource", lambda p: _names(p, request.resource, context))]
    effects = {s["Effect"] for s in for_resource if not _unmet(s, context)}
    if "Deny" in effects:
        return "an explicit deny"
    if "Allow" in effects:
        return None
    if unmet := [_unmet(s, context)[0] for s in for_resource if s["Effect"] == "Allow"]:
        return "unmet condition: " + "; ".join(unmet)
    if any(s["Effect"] == "Allow" for s in for_action):
        return "no statement allows the action on this resource"
    return "no statement allows the action"


def like(pattern, text):
    """AWS's wildcards: only * and ?."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), text, re.DOTALL) is not None


def _listed(value):
    return value if isinstance(value, list) else [value]


def _covers(statement, element, matches):
    if element in statement:
        return any(map(matches, _listed(statement[element])))
    return "Not" + element in statement and not any(map(matches, _listed(statement["Not" + element])))


def _names(pattern, arn, context):
    pattern = _fill(pattern, context)
    return pattern is not None and _arn_like(pattern, arn)


def _arn_like(pattern, arn):
    """A wildcard stays within its field, except that one which ends a short pattern covers the rest."""
    wanted = pattern.split(":", 5)
    given = arn.split(":", len(wanted) - 1)
    return len(wanted) == len(given) and all(map(like, wanted, given))


def _fill(text, context):
    """Policy variables replaced; None, which matches nothing, if one has no value."""
    try:
        return re.sub(r"\$\{(.+?)\}", lambda match: _text(context[match[1].lower()][0]), text)
    except KeyError:
        return None


def _text(value):
    return str(value).lower() if isinstance(value, bool) else str(value)


def _numeric(compare):
    return lambda wanted, given: compare(float(given), float(wanted))


COMPARISONS = {
    "StringEquals": operator.eq,
    "StringEqualsIgnoreCase": lambda wanted, given: wanted.lower() == given.lower(),
    "StringLike": like,
    "ArnEquals": _arn_like,
    "ArnLike": _arn_like,
    "Bool": lambda wanted, given: wanted.lower() == given.lower(),
    "NumericEquals": _numeric(operator.eq),
    "NumericLessThan": _numeric(operator.lt),
    "NumericLessThanEquals": _numeric(operator.le),
    "NumericGreaterThan": _numeric(operator.gt),
    "NumericGreaterThanEquals": _numeric(operator.ge),
}


def _unmet(statement, context):
    return [
        f"{test} {key}"
        for test, keys in statement.get("Condition", {}).items()
        for key, wanted in keys.items()
        if not _holds(test, [_fill(_text(w), context) for w in _listed(wanted)], context.get(key.lower()))
    ]


def _holds(test, wanted, given):
    quantifier, _, name = test.rpartition(":")
    if name == "Null":
        return _text(given is None) in wanted
    negated = "Not" in name
    compare = COMPARISONS.get(name.removesuffix("IfExists").replace("Not", ""))
    if compare is None:
        return False
    if given is None:
        return name.endswith("IfExists") or quantifier == "ForAllValues" or (negated and not quantifier)
    results = [any(w is not None and compare(w, _text(value)) for w in wanted) != negated for value in given]
    return any(results) if quantifier == "ForAnyValue" else all(results)
