"""All that `plan` and `up` find out before anything is changed."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from muster.autoscaler.engines.wiring import adapt_commands, engine_port
from muster.autoscaler.monitor.protocol import Rollout, Secrets
from muster.autoscaler.orders import HEAD_SUPPLY, trusts
from muster.cluster import head_files, hosts
from muster.cluster.background import in_background, outcome
from muster.cluster.handle import Handle, Link, pick_head
from muster.cluster.head_files import HeadView
from muster.constants import STATUS_CONNECT_TIMEOUT_S
from muster.errors import NotReady, Obstacle, Unreachable
from muster.model import Instance, Role
from muster.providers.base import Prices, Survey
from muster.schemas.config import ClusterConfig
from muster.schemas.loading import locate
from muster.updater.client import Agent
from muster.updater.files.digests import MountDigests, digest_mounts
from muster.updater.plan import Recipe
from muster.updater.recipe import build_recipe, setup_chain


@dataclass(frozen=True)
class Facts:
    config: ClusterConfig
    instances: Sequence[Instance]
    survey: Survey
    digests: MountDigests
    recipes: Mapping[str, Recipe]  # by worker type, and the head's under HEAD_SUPPLY
    pricing: Future[Prices]
    link: Link | None = None  # to the head, if it runs and answers
    view: HeadView | None = None
    engine_dead: bool = False  # the head finished its start commands, and what they started is gone
    secrets: Secrets | None = None

    @property
    def head(self) -> Instance | None:
        return pick_head(self.instances)

    def applied(self, rollout: Rollout) -> Rollout:
        """--no-restart spares a running engine. One that is dead is started all the same."""
        return replace(rollout, restart=rollout.restart or self.engine_dead)

    def prices(self, wait_s: float | None = 0.0) -> Prices:
        """Those known by then."""
        return self.pricing.result() if wait([self.pricing], wait_s).done else {}

    def close(self) -> None:
        if self.link:
            self.link.transport.close()


def build_recipes(config: ClusterConfig, digests: MountDigests) -> dict[str, Recipe]:
    kinds = [(HEAD_SUPPLY, config.head_commands, Role.HEAD)]
    kinds += [(kind.name, kind.commands, Role.WORKER) for kind in config.worker_types]
    return {
        name: build_recipe(config, adapt_commands(config, steps, role), role, digests) for name, steps, role in kinds
    }


def inspect(handle: Handle) -> Facts:
    config = handle.config
    if config.auth.ssh_private_key:
        handle.login_key()  # any passphrase is asked for here, on the main thread
    listing = in_background(handle.instances)
    digests = digest_mounts(config, handle.store.digests_file)
    recipes = build_recipes(config, digests)
    instances = outcome(listing)
    head = pick_head(instances)
    visit = in_background(lambda: _visit(handle, head))
    chains = {name: setup_chain(recipe) for name, recipe in recipes.items()}
    survey = handle.provider.survey(instances, chains, own_key=not config.auth.ssh_private_key)
    survey = replace(survey, problems=locate(handle.file, survey.problems))
    pricing = in_background(lambda: handle.provider.prices(survey.supplies))
    link, view, engine_dead = outcome(visit)
    secrets = (view and view.secrets) or credible(handle.store.known_secrets(), instances)
    return Facts(config, instances, survey, digests, recipes, pricing, link, view, engine_dead, secrets)


def credible(kept: Secrets | None, instances: Sequence[Instance]) -> Secrets | None:
    """This machine's copy may be from an earlier cluster of the same name, and would make every worker look foreign."""
    workers = [instance for instance in instances if instance.role is Role.WORKER]
    if kept and workers and pick_head(instances) and not any(trusts(w, kept.head_key_public) for w in workers):
        return None
    return kept


def is_still_true(facts: Facts, handle: Handle) -> bool:
    """Another `up` may have come and gone before this one got the lock."""
    listing = in_background(handle.instances)
    same_spec = True
    if facts.link and facts.view:
        try:
            same_spec = head_files.read_all(facts.link.transport).spec == facts.view.spec
        except Unreachable:
            return False
    head, known = pick_head(outcome(listing)), facts.head
    return same_spec and (head and (head.id, head.alive)) == (known and (known.id, known.alive))


def _visit(handle: Handle, head: Instance | None) -> tuple[Link | None, HeadView | None, bool]:
    if head is None:
        if handle.config.provider.type == "local":
            hosts.check_head(handle)
        return None, None, False
    if not head.home:
        handle.login_key()  # without it, resuming the head would only cost money
    if not head.alive:
        return None, None, False
    try:
        link = handle.connect(head, timeout=STATUS_CONNECT_TIMEOUT_S)
    except NotReady:
        return None, None, False
    except Unreachable as error:
        if head.host_key and error.obstacle in (Obstacle.KEY_REJECTED, Obstacle.HOST_KEY_CHANGED):
            raise
        return None, None, False
    with contextlib.ExitStack() as undo:
        undo.callback(link.transport.close)
        view = head_files.read_all(link.transport)
        dead = _engine_is_dead(link, view)
        undo.pop_all()
    return link, view, dead


def _engine_is_dead(link: Link, view: HeadView) -> bool:
    spec, report = view.spec, view.report
    if spec is None or report is None or not report.start_stamp or spec.config.engine != "ray":
        return False
    port = spec.blueprint.engine_port or engine_port(spec.config)
    if Agent(link.transport).probe(spec.head.private_ip or "", port) == "refused":
        return True
    bulletin = view.live_bulletin
    # The port answers, so Ray may only be slow. But a head whose own node has left Ray will not come back.
    return bulletin is not None and bulletin.head_has_left
