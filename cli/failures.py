"""How a command's failure is shown: the cause, then the fix, then an exit code."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator

import click

from muster.cli import output
from muster.errors import ConfigError, Interrupted, MusterError, UsageError

CLOSED_PIPE_CODE = 141  # as if ended by SIGPIPE


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except click.exceptions.Exit:
        raise
    except BrokenPipeError:
        _discard_stdout()
        raise click.exceptions.Exit(CLOSED_PIPE_CODE) from None
    except (KeyboardInterrupt, click.Abort) as interrupt:
        number = interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT
        output.say("Interrupted.")
        _emit(MusterError(f"Interrupted by {signal.Signals(number).name}.", code="interrupted"))
        raise click.exceptions.Exit(128 + number) from None
    except Exception as raised:  # noqa: BLE001 - the last line of defence against a traceback
        error = _as_muster_error(raised)
        if output.settings.verbose and not isinstance(error, UsageError):
            import traceback

            output.say(traceback.format_exc())
        show_error(error)
        _emit(error)
        raise click.exceptions.Exit(output.settings.own_failure_code or error.exit_code) from None


def show_error(error: MusterError) -> None:
    if isinstance(error, ConfigError):
        from muster.cli.views.problems import show_problems

        show_problems(error.file, error.problems)
        return
    output.say(error.message, label="error:", color="red")
    for line in output.clean(error.detail).splitlines():
        output.say(line, label="  │", color="bright_black", wrap=False)
    if fix := error.hint.replace(error.aftermath, "").strip():
        output.say(fix, label="  fix:", color="cyan")
    if error.aftermath and error.aftermath in error.hint:
        output.say(error.aftermath, label="  now:", color="yellow")


def _as_muster_error(error: Exception) -> MusterError:
    if isinstance(error, MusterError):
        return error
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else _command_path()
        return UsageError(error.format_message(), f"`{path} --help` gives the options and an example.")
    if isinstance(error, click.ClickException):
        return MusterError(error.format_message())
    if isinstance(error, OSError) and error.filename:
        return MusterError(f"{error.filename}: {error.strerror}.", "Check the path and its permissions.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC)):
        return MusterError(f"{error.strerror}.", "Free some disk space, and run it again.")
    hint = "This is a fault in Muster." + ("" if output.settings.verbose else " Add -v for the traceback.")
    return MusterError(f"Unexpected {type(error).__name__}: {error}", hint, code="internal")


def _command_path() -> str:
    """Return the command being run, which some of click's errors do not say."""
    context = click.get_current_context(silent=True)
    return f"muster {context.invoked_subcommand}" if context and context.invoked_subcommand else "muster"


def _emit(error: MusterError) -> None:
    if not output.settings.json or output.settings.json_written:
        return
    try:
        output.emit_json({"error": output.error_fields(error)})
    except BrokenPipeError:
        _discard_stdout()


def _discard_stdout() -> None:
    """Point standard output at the null device, or Python's last flush would complain of the closed pipe."""
    with contextlib.suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
