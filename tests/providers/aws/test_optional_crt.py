"""botocore loads AWS's Common Runtime wherever something may need it, and nowhere else."""

import os
import subprocess
import sys

import pytest

LOGIN = "[profile me]\nlogin_session = arn:aws:iam::123456789012:user/me\n"


def has_crt(home, program, **variables):
    code = f"import {program}, muster.providers.aws, botocore.compat; print(botocore.compat.HAS_CRT)"
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_FILE")}
    environment |= {"HOME": str(home), **variables}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "True\n"


def test_the_command_does_without_it_and_a_python_program_keeps_it(tmp_path):
    assert not has_crt(tmp_path, "muster.__main__")
    assert has_crt(tmp_path, "muster")


@pytest.mark.parametrize(
    ("path", "variables"),
    [(".aws/config", {}), (".aws/credentials", {}), (".aws/other", {"AWS_CONFIG_FILE": "~/.aws/other"})],
)
def test_the_command_keeps_it_for_credentials_from_aws_login(tmp_path, path, variables):
    (tmp_path / ".aws").mkdir()
    (tmp_path / path).write_text(LOGIN)
    assert has_crt(tmp_path, "muster.__main__", **variables)
