"""What a test needs from the machine."""

import os

import pytest


def require(condition, reason):
    """Skip where the machine lacks something. CI must have everything, so there it is a failure."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
