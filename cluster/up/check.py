"""`plan --check`: the plan, and all that can be found out beforehand about whether `up` would succeed."""

from __future__ import annotations

import contextlib
import time

from muster.cluster.client import ClusterClient
from muster.cluster.results import CheckReport, UpOptions, UpPlan
from muster.cluster.up import refusals
from muster.cluster.up.actions import decide
from muster.cluster.up.preflight import build_recipes, inspect
from muster.cluster.up.preview import describe
from muster.errors import CloudRefused, UsageError
from muster.model import Problem
from muster.providers import provider_type
from muster.providers.base import AccountCheck
from muster.schemas.loading import locate
from muster.updater.files.digests import digest_mounts
from muster.updater.recipe import setup_chain


def check(client: ClusterClient, options: UpOptions) -> CheckReport:
    config = client.config
    if not options.use_cache:
        client.store.forget_caches()
    recipes = build_recipes(config, digest_mounts(config, client.store.digests_file))
    chains = {name: setup_chain(recipe) for name, recipe in recipes.items()}
    result = provider_type(config).check_account(config, client.store.folder, chains)
    plan, problems = None, list(locate(client.file, result.problems))
    try:
        plan, more = _plan(client, options)
        problems += more
    except CloudRefused:
        if not result.failed:  # else it has been listed
            raise
    found = AccountCheck(tuple(dict.fromkeys(problems)))
    in_order = sorted(found.problems, key=lambda problem: problem.severity != "error")
    return CheckReport(not found.failed, tuple(in_order), result.checked, result.unchecked, plan)


def _plan(client: ClusterClient, options: UpOptions) -> tuple[UpPlan | None, list[Problem]]:
    """Return the plan if there can be one, and what `up` itself would refuse."""
    with contextlib.closing(inspect(client)) as facts:
        problems = list(facts.preflight.problems)
        if facts.preflight.errors:
            return None, problems
        prices = facts.prices(wait_s=None)
        actions = decide(facts, options, prices)
        try:
            refusals.refuse_any(facts, actions, prices)
        except UsageError as error:
            problems.append(Problem("error", error.code, "", error.message, error.hint))
        return describe(facts, actions, prices, time.time()), problems
