"""IAM's rules of evaluation."""

import pytest

from tests.minicloud.aws.policy import Request, denial

INSTANCE = "arn:aws:ec2:us-west-2:123456789012:instance/i-1"
ALLOW_ALL = {"Effect": "Allow", "Action": "*", "Resource": "*"}


def judge(*statements, resource=INSTANCE, context=None):
    return denial([{"Statement": list(statements)}], Request("ec2:StopInstances", resource, context or {}))


def test_a_denial_says_how_near_the_policy_came():
    assert judge() == "no statement allows the action"
    assert judge(ALLOW_ALL | {"Resource": "arn:aws:s3:::*"}) == "no statement allows the action on this resource"
    assert judge(ALLOW_ALL | {"Condition": {"Null": {"k": "false"}}}) == "unmet condition: Null k"
    assert judge(ALLOW_ALL, ALLOW_ALL | {"Effect": "Deny"}) == "an explicit deny"
    assert judge(ALLOW_ALL, ALLOW_ALL | {"Effect": "Deny", "Condition": {"Null": {"k": "false"}}}) is None


@pytest.mark.parametrize(
    ("element", "allowed"),
    [
        ({"Action": "EC2:stop*"}, True),
        ({"Action": ["ec2:StartInstances", "ec2:Stop"]}, False),
        ({"NotAction": "iam:*"}, True),
        ({"NotAction": "ec2:*"}, False),
    ],
)
def test_actions(element, allowed):
    assert (judge({"Effect": "Allow", "Resource": "*"} | element) is None) == allowed


@pytest.mark.parametrize(
    ("pattern", "resource", "allowed"),
    [
        ("arn:aws:ec2:*:*:instance/*", INSTANCE, True),
        ("arn:aws:ec2:*", INSTANCE, True),
        ("arn:aws:ec2:us-east-1:*:instance/*", INSTANCE, False),
        ("arn:aws:ec2:*:*:Instance/*", INSTANCE, False),
        ("arn:aws:ec2:*:*:instance/*", "*", False),
        ("arn:aws:ec2:*:*:image/*", "arn:aws:ec2:us-west-2::image/ami-1", True),
        ("arn:aws:ec2:*:123456789012:image/*", "arn:aws:ec2:us-west-2::image/ami-1", False),
        ("arn:aws:iam::*:role/muster-*", "arn:aws:iam::1:role/path/muster-a", False),
    ],
)
def test_resources(pattern, resource, allowed):
    assert (judge(ALLOW_ALL | {"Resource": pattern}, resource=resource) is None) == allowed


@pytest.mark.parametrize(
    ("test", "wanted", "given", "holds"),
    [
        ("StringEquals", ["a", "b"], "b", True),
        ("StringEquals", "a", "A", False),
        ("StringEquals", "*", "a", False),
        ("StringEquals", "a", None, False),
        ("StringEquals", "${other}", "x", True),
        ("StringEquals", "${absent}", "", False),
        ("StringEqualsIfExists", "a", None, True),
        ("StringNotEquals", ["a", "b"], "b", False),
        ("StringNotEquals", "a", None, True),
        ("StringLike", "a?-*", "ab-cd", True),
        ("StringLike", "[a]", "a", False),
        ("ArnLike", "arn:aws:iam::aws:policy/*", "arn:aws:iam::aws:policy/S3", True),
        ("ArnNotLike", "arn:aws:iam::aws:policy/*", "arn:aws:iam::1:policy/S3", True),
        ("Null", "true", None, True),
        ("Null", False, None, False),
        ("Bool", "true", True, True),
        ("NumericLessThan", "10", 9, True),
        ("ForAllValues:StringEquals", ["a", "b"], ["a"], True),
        ("ForAllValues:StringEquals", ["a", "b"], ["a", "c"], False),
        ("ForAllValues:StringEquals", "a", [], True),
        ("ForAllValues:StringNotEquals", "a", ["a", "c"], False),
        ("ForAnyValue:StringLike", "a*", ["c", "ab"], True),
        ("ForAnyValue:StringNotEquals", "a", None, False),
        ("NoSuchTest", "a", "a", False),
    ],
)
def test_conditions(test, wanted, given, holds):
    statement = ALLOW_ALL | {"Condition": {test: {"aws:Key": wanted}}}
    assert (judge(statement, context={"AWS:key": given, "other": "x"}) is None) == holds
