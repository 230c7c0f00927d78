"""`plan` and `up`."""

from __future__ import annotations

import contextlib
import getpass
import socket
import time
from collections.abc import Callable, Iterator

from muster import constants as limit
from muster.cluster import limit_checks, undo
from muster.cluster.converge import Convergence
from muster.cluster.handle import Handle
from muster.cluster.head_link import Deadline
from muster.cluster.inspection import Facts, inspect, is_still_true
from muster.cluster.intent import Intent, decide
from muster.cluster.preview import describe, question
from muster.cluster.results import Confirm, Question, UpOptions, UpPlan, UpResult, agree
from muster.cluster.waiting import HeadFailed
from muster.errors import ClusterBusy, ConfigError, Declined, MusterError, UsageError
from muster.model import Findings, Note


def plan(handle: Handle, options: UpOptions) -> UpPlan:
    if not options.use_cache:
        handle.store.forget_caches()
    with contextlib.closing(_inspect(handle)) as facts:
        prices = facts.prices(wait_s=None)
        return describe(facts, decide(facts, options, prices), prices, time.time())


def up(
    handle: Handle,
    options: UpOptions,
    *,
    confirm: Confirm,
    confirm_rollback: Confirm = agree,
    disposable: bool = False,
    on_ready: Callable[[], object] = lambda: None,
) -> UpResult:
    """A `disposable` cluster must be new, and nothing of it is kept after a failure.

    `on_ready` is called while a signal would still undo the launch, so that a caller can take over with no gap.
    """
    if options.no_restart and options.restart_only:
        raise UsageError("--no-restart and --restart-only contradict each other.", "Give one of them.")
    if not options.use_cache:
        handle.store.forget_caches()
    with contextlib.ExitStack() as stack:
        began = time.monotonic()
        facts = stack.enter_context(contextlib.closing(_inspect(handle)))
        checks_s = time.monotonic() - began
        intent = _agree(handle, facts, options, confirm, disposable)
        deadline = Deadline(options.timeout_s)
        waited = stack.enter_context(_lock(handle, options))
        if waited or not is_still_true(facts, handle):
            handle.report(Note("The cluster may have changed in the meantime, so the plan is made again."))
            facts = stack.enter_context(contextlib.closing(_inspect(handle)))
            intent = _agree(handle, facts, options, confirm, disposable)
        run = stack.enter_context(contextlib.closing(Convergence(handle, facts, intent, options, deadline, checks_s)))
        try:
            result = run.converge()
            on_ready()
            return result
        except (KeyboardInterrupt, SystemExit):
            undo.after_interrupt(handle, run.ledger, facts.prices(), agree if disposable else confirm_rollback)
            raise
        except Exception as error:
            _clear_up(handle, run, facts, error, disposable)
            raise


def _clear_up(handle: Handle, run: Convergence, facts: Facts, error: Exception, disposable: bool) -> None:
    if isinstance(error, MusterError) and error.code == ClusterBusy.code:
        return  # what runs now belongs to the command that took over
    if disposable:
        removed = undo.roll_back(handle, run.ledger)
        if removed and isinstance(error, MusterError) and "`muster up`" in error.hint:
            error.hint = "The cluster has been removed."
        return
    told = error if isinstance(error, MusterError) else MusterError(str(error))
    keep_workers = run.monitor_runs and not isinstance(error, HeadFailed)
    undo.after_failure(handle, run.ledger, told, facts.prices(), keep_workers=keep_workers)
    if told is not error and told.hint:
        handle.report(Note(told.hint, warning=True))


def _inspect(handle: Handle) -> Facts:
    facts = inspect(handle)
    problems = facts.survey.problems
    if any(problem.severity == "error" for problem in problems):
        facts.close()
        raise ConfigError(handle.file, problems)
    if problems:
        handle.report(Findings(handle.file, problems))
    return facts


def _agree(handle: Handle, facts: Facts, options: UpOptions, confirm: Confirm, disposable: bool) -> Intent:
    config = handle.config
    if disposable and facts.instances:
        hint = "Give this one another name with -n, or end that one with `muster down --terminate`."
        raise UsageError(f"A cluster named {config.name} already has instances.", hint, code="name_in_use")
    patience_s = limit.UNATTENDED_PRICE_WAIT_S if options.unattended else limit.PROMPT_PRICE_WAIT_S
    prices = facts.prices(wait_s=None if config.limits.max_cost_usd else patience_s)
    if config.limits.max_cost_usd:
        limit_checks.require_prices(facts, prices)
    intent = decide(facts, options, prices)
    if intent.head_runs:
        limit_checks.refuse_passed(config.limits, facts.view)
    preview = describe(facts, intent, prices, time.time())
    if not confirm(Question(question(config, intent, preview), preview)):
        raise Declined
    return intent


@contextlib.contextmanager
def _lock(handle: Handle, options: UpOptions) -> Iterator[bool]:
    """Yields whether another command held it first."""
    give_up_at = time.monotonic() + (options.timeout_s or limit.LOCK_WAIT_S)
    with contextlib.ExitStack() as held:
        said = False
        while True:
            try:
                held.enter_context(handle.provider.lock(_holder()))
                break
            except ClusterBusy as busy:
                if time.monotonic() > give_up_at:
                    raise
                if not said:
                    handle.report(Note(f"{busy.message.rstrip('.')}. Waiting for it.", warning=True))
                said = True
                time.sleep(2 * limit.HEAD_POLL_S)
        yield said


def _holder() -> str:
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        user = "someone"
    return f"`muster up` of {user} on {socket.gethostname()}"
