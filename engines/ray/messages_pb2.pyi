# ruff: noqa
# fmt: off
# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RayNodeStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNSPECIFIED: _ClassVar[RayNodeStatus]
    RUNNING: _ClassVar[RayNodeStatus]
    DEAD: _ClassVar[RayNodeStatus]
    IDLE: _ClassVar[RayNodeStatus]
    DRAINING: _ClassVar[RayNodeStatus]

class LabelOperator(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LABEL_OPERATOR_UNSPECIFIED: _ClassVar[LabelOperator]
    LABEL_IN: _ClassVar[LabelOperator]
    LABEL_NOT_IN: _ClassVar[LabelOperator]

class DrainNodeReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DRAIN_UNSPECIFIED: _ClassVar[DrainNodeReason]
    DRAIN_IDLE: _ClassVar[DrainNodeReason]
    DRAIN_PREEMPTION: _ClassVar[DrainNodeReason]

class NodeDeathReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DEATH_UNSPECIFIED: _ClassVar[NodeDeathReason]
    DEATH_EXPECTED: _ClassVar[NodeDeathReason]
    DEATH_UNEXPECTED: _ClassVar[NodeDeathReason]
    DEATH_PREEMPTED: _ClassVar[NodeDeathReason]

class PlacementStrategy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PACK: _ClassVar[PlacementStrategy]
    STRICT_SPREAD: _ClassVar[PlacementStrategy]

class ActorState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTOR_DEPENDENCIES_UNREADY: _ClassVar[ActorState]
    ACTOR_PENDING_CREATION: _ClassVar[ActorState]
    ACTOR_ALIVE: _ClassVar[ActorState]
    ACTOR_RESTARTING: _ClassVar[ActorState]
UNSPECIFIED: RayNodeStatus
RUNNING: RayNodeStatus
DEAD: RayNodeStatus
IDLE: RayNodeStatus
DRAINING: RayNodeStatus
LABEL_OPERATOR_UNSPECIFIED: LabelOperator
LABEL_IN: LabelOperator
LABEL_NOT_IN: LabelOperator
DRAIN_UNSPECIFIED: DrainNodeReason
DRAIN_IDLE: DrainNodeReason
DRAIN_PREEMPTION: DrainNodeReason
DEATH_UNSPECIFIED: NodeDeathReason
DEATH_EXPECTED: NodeDeathReason
DEATH_UNEXPECTED: NodeDeathReason
DEATH_PREEMPTED: NodeDeathReason
PACK: PlacementStrategy
STRICT_SPREAD: PlacementStrategy
ACTOR_DEPENDENCIES_UNREADY: ActorState
ACTOR_PENDING_CREATION: ActorState
ACTOR_ALIVE: ActorState
ACTOR_RESTARTING: ActorState

class EmptyMessage(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetClusterStatusReply(_message.Message):
    __slots__ = ("published", "cluster")
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    published: AutoscalingState
    cluster: ClusterResourceState
    def __init__(self, published: _Optional[_Union[AutoscalingState, _Mapping]] = ..., cluster: _Optional[_Union[ClusterResourceState, _Mapping]] = ...) -> None: ...

class ClusterResourceState(_message.Message):
    __slots__ = ("version", "nodes", "pending", "placement_groups", "constraints", "session")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_GROUPS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    nodes: _containers.RepeatedCompositeFieldContainer[RayNode]
    pending: _containers.RepeatedCompositeFieldContainer[ResourceRequestByCount]
    placement_groups: _containers.RepeatedCompositeFieldContainer[GangResourceRequest]
    constraints: _containers.RepeatedCompositeFieldContainer[ClusterResourceConstraint]
    session: str
    def __init__(self, version: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[RayNode, _Mapping]]] = ..., pending: _Optional[_Iterable[_Union[ResourceRequestByCount, _Mapping]]] = ..., placement_groups: _Optional[_Iterable[_Union[GangResourceRequest, _Mapping]]] = ..., constraints: _Optional[_Iterable[_Union[ClusterResourceConstraint, _Mapping]]] = ..., session: _Optional[str] = ...) -> None: ...

class RayNode(_message.Message):
    __slots__ = ("node_id", "instance_id", "available", "total", "dynamic_labels", "status", "idle_ms", "ip", "labels")
    class AvailableEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class TotalEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class DynamicLabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_LABELS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    IDLE_MS_FIELD_NUMBER: _ClassVar[int]
    IP_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    node_id: bytes
    instance_id: str
    available: _containers.ScalarMap[str, float]
    total: _containers.ScalarMap[str, float]
    dynamic_labels: _containers.ScalarMap[str, str]
    status: RayNodeStatus
    idle_ms: int
    ip: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, node_id: _Optional[bytes] = ..., instance_id: _Optional[str] = ..., available: _Optional[_Mapping[str, float]] = ..., total: _Optional[_Mapping[str, float]] = ..., dynamic_labels: _Optional[_Mapping[str, str]] = ..., status: _Optional[_Union[RayNodeStatus, str]] = ..., idle_ms: _Optional[int] = ..., ip: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ResourceRequestByCount(_message.Message):
    __slots__ = ("request", "count")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    request: ResourceRequest
    count: int
    def __init__(self, request: _Optional[_Union[ResourceRequest, _Mapping]] = ..., count: _Optional[int] = ...) -> None: ...

class ResourceRequest(_message.Message):
    __slots__ = ("resources", "selectors")
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    SELECTORS_FIELD_NUMBER: _ClassVar[int]
    resources: _containers.ScalarMap[str, float]
    selectors: _containers.RepeatedCompositeFieldContainer[LabelSelector]
    def __init__(self, resources: _Optional[_Mapping[str, float]] = ..., selectors: _Optional[_Iterable[_Union[LabelSelector, _Mapping]]] = ...) -> None: ...

class LabelSelector(_message.Message):
    __slots__ = ("rules",)
    RULES_FIELD_NUMBER: _ClassVar[int]
    rules: _containers.RepeatedCompositeFieldContainer[LabelConstraint]
    def __init__(self, rules: _Optional[_Iterable[_Union[LabelConstraint, _Mapping]]] = ...) -> None: ...

class LabelConstraint(_message.Message):
    __slots__ = ("key", "operator", "values")
    KEY_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    key: str
    operator: LabelOperator
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, key: _Optional[str] = ..., operator: _Optional[_Union[LabelOperator, str]] = ..., values: _Optional[_Iterable[str]] = ...) -> None: ...

class GangResourceRequest(_message.Message):
    __slots__ = ("requests", "details", "alternatives")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[ResourceRequest]
    details: str
    alternatives: _containers.RepeatedCompositeFieldContainer[BundleSelector]
    def __init__(self, requests: _Optional[_Iterable[_Union[ResourceRequest, _Mapping]]] = ..., details: _Optional[str] = ..., alternatives: _Optional[_Iterable[_Union[BundleSelector, _Mapping]]] = ...) -> None: ...

class BundleSelector(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[ResourceRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[ResourceRequest, _Mapping]]] = ...) -> None: ...

class ClusterResourceConstraint(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[ResourceRequestByCount]
    def __init__(self, requests: _Optional[_Iterable[_Union[ResourceRequestByCount, _Mapping]]] = ...) -> None: ...

class ReportAutoscalingStateRequest(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: AutoscalingState
    def __init__(self, state: _Optional[_Union[AutoscalingState, _Mapping]] = ...) -> None: ...

class AutoscalingState(_message.Message):
    __slots__ = ("seen_version", "version", "launches", "infeasible", "infeasible_placement_groups", "infeasible_constraints", "pending", "failed")
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    INFEASIBLE_FIELD_NUMBER: _ClassVar[int]
    INFEASIBLE_PLACEMENT_GROUPS_FIELD_NUMBER: _ClassVar[int]
    INFEASIBLE_CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    seen_version: int
    version: int
    launches: _containers.RepeatedCompositeFieldContainer[PendingInstanceRequest]
    infeasible: _containers.RepeatedCompositeFieldContainer[ResourceRequest]
    infeasible_placement_groups: _containers.RepeatedCompositeFieldContainer[GangResourceRequest]
    infeasible_constraints: _containers.RepeatedCompositeFieldContainer[ClusterResourceConstraint]
    pending: _containers.RepeatedCompositeFieldContainer[PendingInstance]
    failed: _containers.RepeatedCompositeFieldContainer[FailedInstanceRequest]
    def __init__(self, seen_version: _Optional[int] = ..., version: _Optional[int] = ..., launches: _Optional[_Iterable[_Union[PendingInstanceRequest, _Mapping]]] = ..., infeasible: _Optional[_Iterable[_Union[ResourceRequest, _Mapping]]] = ..., infeasible_placement_groups: _Optional[_Iterable[_Union[GangResourceRequest, _Mapping]]] = ..., infeasible_constraints: _Optional[_Iterable[_Union[ClusterResourceConstraint, _Mapping]]] = ..., pending: _Optional[_Iterable[_Union[PendingInstance, _Mapping]]] = ..., failed: _Optional[_Iterable[_Union[FailedInstanceRequest, _Mapping]]] = ...) -> None: ...

class PendingInstanceRequest(_message.Message):
    __slots__ = ("instance_type", "node_type", "count", "time")
    INSTANCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    instance_type: str
    node_type: str
    count: int
    time: int
    def __init__(self, instance_type: _Optional[str] = ..., node_type: _Optional[str] = ..., count: _Optional[int] = ..., time: _Optional[int] = ...) -> None: ...

class PendingInstance(_message.Message):
    __slots__ = ("instance_type", "node_type", "instance_id", "ip", "details")
    INSTANCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    IP_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    instance_type: str
    node_type: str
    instance_id: str
    ip: str
    details: str
    def __init__(self, instance_type: _Optional[str] = ..., node_type: _Optional[str] = ..., instance_id: _Optional[str] = ..., ip: _Optional[str] = ..., details: _Optional[str] = ...) -> None: ...

class FailedInstanceRequest(_message.Message):
    __slots__ = ("node_type", "count", "reason", "started", "failed")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    node_type: str
    count: int
    reason: str
    started: int
    failed: int
    def __init__(self, node_type: _Optional[str] = ..., count: _Optional[int] = ..., reason: _Optional[str] = ..., started: _Optional[int] = ..., failed: _Optional[int] = ...) -> None: ...

class ReportClusterConfigRequest(_message.Message):
    __slots__ = ("config",)
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    config: ClusterConfig
    def __init__(self, config: _Optional[_Union[ClusterConfig, _Mapping]] = ...) -> None: ...

class ClusterConfig(_message.Message):
    __slots__ = ("max_resources", "groups")
    class MaxResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MAX_RESOURCES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    max_resources: _containers.ScalarMap[str, int]
    groups: _containers.RepeatedCompositeFieldContainer[NodeGroupConfig]
    def __init__(self, max_resources: _Optional[_Mapping[str, int]] = ..., groups: _Optional[_Iterable[_Union[NodeGroupConfig, _Mapping]]] = ...) -> None: ...

class NodeGroupConfig(_message.Message):
    __slots__ = ("resources", "min_count", "max_count", "name")
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    MAX_COUNT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    resources: _containers.ScalarMap[str, int]
    min_count: int
    max_count: int
    name: str
    def __init__(self, resources: _Optional[_Mapping[str, int]] = ..., min_count: _Optional[int] = ..., max_count: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class DrainNodeRequest(_message.Message):
    __slots__ = ("node_id", "reason", "message", "deadline_ms")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    node_id: bytes
    reason: DrainNodeReason
    message: str
    deadline_ms: int
    def __init__(self, node_id: _Optional[bytes] = ..., reason: _Optional[_Union[DrainNodeReason, str]] = ..., message: _Optional[str] = ..., deadline_ms: _Optional[int] = ...) -> None: ...

class DrainNodeReply(_message.Message):
    __slots__ = ("accepted", "objection")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    OBJECTION_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    objection: str
    def __init__(self, accepted: bool = ..., objection: _Optional[str] = ...) -> None: ...

class UnregisterNodeRequest(_message.Message):
    __slots__ = ("node_id", "death")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    DEATH_FIELD_NUMBER: _ClassVar[int]
    node_id: bytes
    death: NodeDeathInfo
    def __init__(self, node_id: _Optional[bytes] = ..., death: _Optional[_Union[NodeDeathInfo, _Mapping]] = ...) -> None: ...

class NodeDeathInfo(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: NodeDeathReason
    message: str
    def __init__(self, reason: _Optional[_Union[NodeDeathReason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class RemoveNodesRequest(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[RemovedNode]
    def __init__(self, nodes: _Optional[_Iterable[_Union[RemovedNode, _Mapping]]] = ...) -> None: ...

class RemovedNode(_message.Message):
    __slots__ = ("node_id",)
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    node_id: bytes
    def __init__(self, node_id: _Optional[bytes] = ...) -> None: ...

class InternalKVGetRequest(_message.Message):
    __slots__ = ("key", "namespace")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    namespace: bytes
    def __init__(self, key: _Optional[bytes] = ..., namespace: _Optional[bytes] = ...) -> None: ...

class InternalKVGetReply(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: bytes
    def __init__(self, value: _Optional[bytes] = ...) -> None: ...

class GetInternalConfigReply(_message.Message):
    __slots__ = ("config",)
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    config: str
    def __init__(self, config: _Optional[str] = ...) -> None: ...

class InternalKVPutRequest(_message.Message):
    __slots__ = ("key", "value", "overwrite")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    OVERWRITE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    value: bytes
    overwrite: bool
    def __init__(self, key: _Optional[bytes] = ..., value: _Optional[bytes] = ..., overwrite: bool = ...) -> None: ...

class InternalKVKeysRequest(_message.Message):
    __slots__ = ("prefix", "namespace")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    prefix: bytes
    namespace: bytes
    def __init__(self, prefix: _Optional[bytes] = ..., namespace: _Optional[bytes] = ...) -> None: ...

class InternalKVKeysReply(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class GetAllJobInfoRequest(_message.Message):
    __slots__ = ("skip_submission_info", "skip_running_tasks")
    SKIP_SUBMISSION_INFO_FIELD_NUMBER: _ClassVar[int]
    SKIP_RUNNING_TASKS_FIELD_NUMBER: _ClassVar[int]
    skip_submission_info: bool
    skip_running_tasks: bool
    def __init__(self, skip_submission_info: bool = ..., skip_running_tasks: bool = ...) -> None: ...

class GetAllJobInfoReply(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobTableData]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobTableData, _Mapping]]] = ...) -> None: ...

class JobTableData(_message.Message):
    __slots__ = ("job_id", "is_dead", "config")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    IS_DEAD_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    job_id: bytes
    is_dead: bool
    config: RayJobConfig
    def __init__(self, job_id: _Optional[bytes] = ..., is_dead: bool = ..., config: _Optional[_Union[RayJobConfig, _Mapping]] = ...) -> None: ...

class RayJobConfig(_message.Message):
    __slots__ = ("namespace", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, namespace: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class AddJobRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: JobTableData
    def __init__(self, job: _Optional[_Union[JobTableData, _Mapping]] = ...) -> None: ...

class CreatePlacementGroupRequest(_message.Message):
    __slots__ = ("spec",)
    SPEC_FIELD_NUMBER: _ClassVar[int]
    spec: PlacementGroupSpec
    def __init__(self, spec: _Optional[_Union[PlacementGroupSpec, _Mapping]] = ...) -> None: ...

class PlacementGroupSpec(_message.Message):
    __slots__ = ("id", "name", "bundles", "strategy", "creator_job_id", "is_detached", "max_cpu_fraction_per_node")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BUNDLES_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    CREATOR_JOB_ID_FIELD_NUMBER: _ClassVar[int]
    IS_DETACHED_FIELD_NUMBER: _ClassVar[int]
    MAX_CPU_FRACTION_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    name: str
    bundles: _containers.RepeatedCompositeFieldContainer[Bundle]
    strategy: PlacementStrategy
    creator_job_id: bytes
    is_detached: bool
    max_cpu_fraction_per_node: float
    def __init__(self, id: _Optional[bytes] = ..., name: _Optional[str] = ..., bundles: _Optional[_Iterable[_Union[Bundle, _Mapping]]] = ..., strategy: _Optional[_Union[PlacementStrategy, str]] = ..., creator_job_id: _Optional[bytes] = ..., is_detached: bool = ..., max_cpu_fraction_per_node: _Optional[float] = ...) -> None: ...

class Bundle(_message.Message):
    __slots__ = ("id", "resources", "node_id", "label_selector")
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LabelSelectorEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_SELECTOR_FIELD_NUMBER: _ClassVar[int]
    id: BundleIdentifier
    resources: _containers.ScalarMap[str, float]
    node_id: bytes
    label_selector: _containers.ScalarMap[str, str]
    def __init__(self, id: _Optional[_Union[BundleIdentifier, _Mapping]] = ..., resources: _Optional[_Mapping[str, float]] = ..., node_id: _Optional[bytes] = ..., label_selector: _Optional[_Mapping[str, str]] = ...) -> None: ...

class BundleIdentifier(_message.Message):
    __slots__ = ("group_id", "index")
    GROUP_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    group_id: bytes
    index: int
    def __init__(self, group_id: _Optional[bytes] = ..., index: _Optional[int] = ...) -> None: ...

class PlacementGroupRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    def __init__(self, id: _Optional[bytes] = ...) -> None: ...

class GetPlacementGroupReply(_message.Message):
    __slots__ = ("group",)
    GROUP_FIELD_NUMBER: _ClassVar[int]
    group: PlacementGroupTableData
    def __init__(self, group: _Optional[_Union[PlacementGroupTableData, _Mapping]] = ...) -> None: ...

class PlacementGroupTableData(_message.Message):
    __slots__ = ("bundles",)
    BUNDLES_FIELD_NUMBER: _ClassVar[int]
    bundles: _containers.RepeatedCompositeFieldContainer[Bundle]
    def __init__(self, bundles: _Optional[_Iterable[_Union[Bundle, _Mapping]]] = ...) -> None: ...

class GetAllActorInfoRequest(_message.Message):
    __slots__ = ("show_dead_jobs", "filters")
    SHOW_DEAD_JOBS_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    show_dead_jobs: bool
    filters: ActorFilters
    def __init__(self, show_dead_jobs: bool = ..., filters: _Optional[_Union[ActorFilters, _Mapping]] = ...) -> None: ...

class ActorFilters(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: ActorState
    def __init__(self, state: _Optional[_Union[ActorState, str]] = ...) -> None: ...

class GetAllActorInfoReply(_message.Message):
    __slots__ = ("actors",)
    ACTORS_FIELD_NUMBER: _ClassVar[int]
    actors: _containers.RepeatedCompositeFieldContainer[ActorTableData]
    def __init__(self, actors: _Optional[_Iterable[_Union[ActorTableData, _Mapping]]] = ...) -> None: ...

class ActorTableData(_message.Message):
    __slots__ = ("state", "address")
    STATE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    state: ActorState
    address: Address
    def __init__(self, state: _Optional[_Union[ActorState, str]] = ..., address: _Optional[_Union[Address, _Mapping]] = ...) -> None: ...

class Address(_message.Message):
    __slots__ = ("node_id",)
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    node_id: bytes
    def __init__(self, node_id: _Optional[bytes] = ...) -> None: ...

class ReportJobErrorRequest(_message.Message):
    __slots__ = ("notice",)
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    notice: ErrorTableData
    def __init__(self, notice: _Optional[_Union[ErrorTableData, _Mapping]] = ...) -> None: ...

class ErrorTableData(_message.Message):
    __slots__ = ("job_id", "type", "text", "time")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    job_id: bytes
    type: str
    text: str
    time: float
    def __init__(self, job_id: _Optional[bytes] = ..., type: _Optional[str] = ..., text: _Optional[str] = ..., time: _Optional[float] = ...) -> None: ...
