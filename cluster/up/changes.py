"""Puts into words what `up` will change, and the question that it asks first. Pure."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from muster.autoscaler.node_plans import head_plan
from muster.autoscaler.orders import head_resources
from muster.autoscaler.progress import first_line
from muster.autoscaler.protocol import Rollout, Spec
from muster.cluster.head.head_files import HeadView
from muster.cluster.head.monitor_install import code_digest
from muster.cluster.results import Change, UpPlan, count
from muster.cluster.up.actions import UpActions
from muster.cluster.up.preflight import ClusterFacts
from muster.engines import engine_type
from muster.model import Instance, Role
from muster.providers import provider_type
from muster.providers.base import HEAD_KEY
from muster.schemas.config import Auth, ClusterConfig, FileRules
from muster.updater.plan import NodePlan, NodeReport, Phase, PlannedStep, Progress, Recipe
from muster.updater.recipe import preview

_STEPS_NAMED = 6
_SETUP_PHASES = (Phase.INITIALIZATION, Phase.CONTAINER, Phase.SETUP)


def list_changes(facts: ClusterFacts, actions: UpActions) -> tuple[Change, ...]:
    """Return what `up` will change, in order. Steps that it skips are listed only beside a real change."""
    changes = [
        *(Change("create", text) for text in facts.preflight.creates),
        *(Change("copy", f"what each node lacks of {url} at {to}") for to, url in facts.config.files.buckets.items()),
        *_machine_changes(facts.config, actions),
        *(_updates(facts, actions) if actions.head_runs else _first_setup(facts, actions)),
    ]
    return tuple(changes) if any(change.action != "skip" for change in changes) else ()


def question(facts: ClusterFacts, actions: UpActions, plan: UpPlan) -> str:
    """Return what to ask before the plan is applied, which is nothing if it changes nothing."""
    if not plan.changes:
        return ""
    if actions.head is None and actions.old_heads:
        return "Replace the head, and lose its disk?"
    if not actions.head_runs:
        return f"Start {plan.cluster}?"
    if any(change.action == "restart" for change in _node_updates(facts, actions)):
        return "Apply these changes, with the restart?"
    spared = f"{_engine(facts)} is not" if engine_type(facts.config).has_scheduler else "Nothing is"
    return f"Apply these changes? {spared} restarted."


def _by_type(instances: Iterable[Instance]) -> str:
    return _workers(Counter(instance.node_type for instance in instances))


def _workers(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count(number, 'worker')} of type {name}" for name, number in counts.items())


def _place(name: str) -> str:
    return "the head" if name == HEAD_KEY else f"workers of type {name}"


def _machine_changes(config: ClusterConfig, actions: UpActions) -> Iterator[Change]:
    existing = provider_type(config).existing_hosts
    for old in actions.old_heads:
        if actions.head is None:
            yield Change("replace", f"the head {old.id}, as its node_config or type changed. Its disk will be lost.")
        else:
            yield Change("terminate", f"{old.id}, a second head that an interrupted `up` left")
    if actions.head is None and not actions.old_heads:
        yield Change("use", f"{config.provider.head_ip} as the head") if existing else Change("launch", "the head")
    elif actions.head and actions.head.is_stopped:
        yield Change("resume", f"the head {actions.head.id}")
    if draining := actions.draining:
        yield Change("replace", f"{_by_type(draining)}, made from an older file, once the work there has finished")
    if ending := [i for i in actions.outdated if i not in draining]:
        yield Change("terminate", f"{_by_type(ending)}, made from an older file or for another head")
    if actions.resume:
        yield Change("resume", _by_type(actions.resume))
    if actions.launch:
        yield Change("use" if existing else "launch", _workers(actions.launch))


def _first_setup(facts: ClusterFacts, actions: UpActions) -> Iterator[Change]:
    if actions.old_heads and actions.head is None and (staying := _staying(facts, actions)):
        yield Change("restart", f"{_engine(facts)} on {_by_type(staying)}, for the new head")
    if actions.head is not None:
        yield Change("run", "initialization and start commands, and any setup step that changed")
        return
    if facts.digests.files:
        yield Change("copy", f"{count(len(facts.digests.files), 'file')} to every node")
    for name, recipe in facts.recipes.items():
        baked = facts.preflight.by_type[name].baked
        steps = _user_steps(recipe.steps)
        if steps and (name == HEAD_KEY or name in actions.launch):
            less = ", but for those that its baked image has done" if baked else ""
            less = ", but for any done there before" if provider_type(facts.config).existing_hosts else less
            yield Change("run", f"{count(len(steps), 'setup step')} on {_place(name)}{less}")


def _updates(facts: ClusterFacts, actions: UpActions) -> Iterator[Change]:
    """Yield the changes to a cluster whose head runs: those to its nodes, then those to its rules and its monitor."""
    view, changes = facts.view, list(_node_updates(facts, actions))
    yield from changes
    if view is None or view.spec is None or view.secrets is None:
        return
    if (cidrs := facts.config.provider.ssh_cidrs) != view.spec.config.provider.ssh_cidrs:
        yield Change("create", f"rules that open SSH to {', '.join(cidrs) or 'no address'}, in place of the old")
    if view.live_status is None:
        yield Change("restart", "the monitor, which is not running")
    elif view.spec.code != code_digest():
        yield Change("restart", "the monitor, as this version of Muster; the nodes are not disturbed")
    elif _settings(view.spec.config) != _settings(facts.config) and all(c.action != "run" for c in changes):
        yield Change("copy", "the changed cluster file, to the monitor")


def _node_updates(facts: ClusterFacts, actions: UpActions) -> Iterator[Change]:
    """Yield what is copied to, run on and restarted on the nodes that stay."""
    view = facts.view
    if view is None or view.spec is None or view.secrets is None:
        yield Change("run", "whatever the head and the workers have not finished")
        if actions.rollout.restart and facts.head and facts.head.host_key and view is None:
            text = f"{_engine(facts)}, if a step has changed; the head could not be asked. Running work would be lost."
            yield Change("restart", text, ends_work=True)
        return
    config, rollout, before = facts.config, facts.applied(actions.rollout), view.spec
    # `plan` runs without a secret that `up` would need, and then takes it to be unchanged.
    kept = {name: value for name, value in view.secrets.variables.items() if name in config.secrets}
    secrets = dataclasses.replace(view.secrets, variables={**kept, **facts.secret_values})
    old, new = {**before.config.env, **view.secrets.variables}, {**config.env, **secrets.variables}
    if variables := sorted(name for name in {*old, *new} if old.get(name) != new.get(name)):
        yield Change("copy", f"the changed variables ({', '.join(variables)}), to every node")
    if not view.has_files(facts.digests.total) and facts.digests.files:
        yield Change("copy", "the mounted files that changed, to every node")
    resources = head_resources(facts.preflight, before.head, before.head_resources)
    spec = msgspec.structs.replace(before, config=config, rollout=rollout, head_resources=resources)
    pending = {HEAD_KEY: list(preview(head_plan(spec, secrets, facts.recipes[HEAD_KEY]), view.report))}
    for name in sorted({worker.node_type for worker in _staying(facts, actions)} & {*facts.recipes}):
        changed = bool(variables) or _start_settings(config, name) != _start_settings(before.config, name)
        pending[name] = worker_steps(facts.recipes[name], _finished(view, before, name), rollout, env_changed=changed)
    for name, steps in pending.items():
        yield from _step_changes(_place(name), facts.recipes[name], steps)
    restarting = [name for name, steps in pending.items() if any(step.phase is Phase.START for step in steps)]
    yield from _restart(facts, restarting)
    everywhere = engine_type(config).has_scheduler and HEAD_KEY in restarting
    put_off = any(_setup_steps(steps) for name, steps in pending.items() if name not in restarting)
    if put_off and not rollout.restart and not everywhere:
        yield Change("skip", "the restart, which the next `up` without --no-restart makes")


def _staying(facts: ClusterFacts, actions: UpActions) -> list[Instance]:
    return [i for i in facts.instances if i.alive and i.role is Role.WORKER and i not in actions.outdated]


def _restart(facts: ClusterFacts, by_type: Sequence[str]) -> Iterator[Change]:
    if facts.engine_dead and HEAD_KEY in by_type:
        yield Change("restart", f"{_engine(facts)}, which is not running on the head")
    elif HEAD_KEY in by_type and engine_type(facts.config).has_scheduler:
        yield Change("restart", f"{_engine(facts)} on every node. Work that is running will be lost.", ends_work=True)
    elif by_type:
        places = " and ".join(map(_place, by_type))
        yield Change(
            "restart", f"{_engine(facts)} on {places}. Work that is running there will be lost.", ends_work=True
        )


def _engine(facts: ClusterFacts) -> str:
    return engine_type(facts.config).label


def _finished(view: HeadView, before: Spec, name: str) -> Sequence[tuple[str, ...]]:
    """Return each distinct list of steps that a type's workers have finished, or else the list they were last given."""
    reported = view.live_status and view.live_status.finished.get(name)
    return reported or [tuple(step.fingerprint for step in before.recipes.get(name, Recipe()).steps)]


def worker_steps(
    recipe: Recipe, finished: Iterable[tuple[str, ...]], rollout: Rollout, *, env_changed: bool
) -> list[PlannedStep]:
    """Return the steps that any of a type's started workers would run, as the agent's own journal decides it."""
    plan = NodePlan(
        id="preview",
        node_id="worker",
        recipe=recipe,
        restart=rollout.restart,
        setup=rollout.setup,
        rerun_tokens=rollout.rerun_tokens,
        restart_tokens=rollout.restart_tokens + (("new environment",) if env_changed else ()),
    )
    reports = [NodeReport(Progress.DONE, finished=steps, start_stamp="started", ever_set_up=True) for steps in finished]
    pending = {step for report in reports for step in preview(plan, report)}
    return [step for step in recipe.steps if step in pending]


def _step_changes(place: str, recipe: Recipe, pending: Sequence[PlannedStep]) -> Iterator[Change]:
    steps = _setup_steps(pending)
    for step in steps[:_STEPS_NAMED]:
        yield Change("run", f"on {place}: {first_line(step.label or step.command)}")
    if len(steps) > _STEPS_NAMED:
        yield Change("run", f"on {place}: {count(len(steps) - _STEPS_NAMED, 'more step')}")
    if skipped := len(_user_steps(recipe.steps)) - len(_user_steps(steps)):
        yield Change("skip", f"on {place}: {count(skipped, 'setup step')}")


def _setup_steps(steps: Iterable[PlannedStep]) -> list[PlannedStep]:
    return [step for step in steps if step.phase in _SETUP_PHASES]


def _user_steps(steps: Iterable[PlannedStep]) -> list[PlannedStep]:
    return [step for step in _setup_steps(steps) if not step.label]


def _start_settings(config: ClusterConfig, name: str) -> object:
    node_type = config.node_types.get(name)
    return node_type and (node_type.resources, node_type.labels)


def _settings(config: ClusterConfig) -> ClusterConfig:
    """Return the config without what differs from one laptop to another."""
    return dataclasses.replace(config.with_provider(aws_credentials={}), auth=Auth(), files=FileRules())
