"""What a plan's step or file becomes on the node."""

import re
from typing import Dict, List, Optional, Tuple

from . import container, layout, login
from .journal import SETUP, START
from .layout import AgentError, Json


def check(plan: Json) -> None:
    if plan["version"] > layout.FORMAT_VERSION:
        raise AgentError("The plan comes from a newer Muster than this node's agent.")
    for name in (*plan["env"], *plan["start_env"]):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise AgentError(f"{name!r} cannot be the name of an environment variable.")
    for pattern in plan["work_patterns"]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise AgentError(f"{pattern!r} is not a regular expression: {error}") from error


def files_of(plan: Json) -> Dict[str, str]:
    """By path under home."""
    files = {re.sub(r"^~/", "", path): text for path, text in plan["files"].items()}
    return {**files, layout.ENV: login.exports(plan["env"])}


def write_files(plan: Json) -> None:
    for path, text in files_of(plan).items():
        layout.make_parents(path)
        layout.write_private(path, layout.encode(text))


def container_of(plan: Json, step: Json) -> Optional[Json]:
    """None for a step that runs on the host."""
    docker = plan["recipe"]["docker"]
    inside = docker and step["phase"] in (SETUP, START) and not login.runs_on_host(step["command"])
    return container.address(docker) if inside else None


def invocation(plan: Json, step: Json, extra_env: Dict[str, str]) -> Tuple[List[str], str]:
    """The program to run, and the script for its standard input."""
    env = {**plan["env"], **(plan["start_env"] if step["phase"] == START else {}), **extra_env}
    shell = login.step_shell(plan["login_shells"] and not step.get("plain"))
    where = container_of(plan, step)
    argv = container.step_argv(where, shell) if where else ["sh", "-c", shell]
    return argv, f"{login.NO_PROMPTS}\n{login.exports(env)}{step['command']}\n"


def describe(plan: Json, step: Json) -> Json:
    """The fields of a StepReport that never change."""
    phase = [each["fingerprint"] for each in plan["recipe"]["steps"] if each["phase"] == step["phase"]]
    return {
        "phase": step["phase"],
        "command": step["label"] or step["command"],
        "number": phase.index(step["fingerprint"]) + 1,
        "of": len(phase),
    }
