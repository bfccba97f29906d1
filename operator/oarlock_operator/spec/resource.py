"""What a user writes: the spec of an InferenceDeployment."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from oarlock_operator.spec.base import Json, Opaque, Section, rules

GPU_RESOURCE = "nvidia.com/gpu"
# Every pod has an entry in status, and etcd refuses an object over 1.5 MiB.
MAX_GROUPS = 500
MAX_PODS = 4000
# Flags that the operator sets, from other fields or for itself.
RESERVED_FLAGS = [
    "--host", "--port", "--probe-port", "--tensor-parallel-size", "-tp", "--nnodes", "--node-rank",
    "--master-addr", "--master-port", "--incarnation", "--restart-policy", "--shutdown-timeout",
    "--recovery-timeout", "--unreachable-timeout", "--termination-log",
]  # fmt: skip

_GPU_LIMIT = "self.engine.resources.limits.nvidia__dot__com__slash__gpu"  # As CEL spells it.
_INT_OR_STRING = {"x-kubernetes-int-or-string": True}
Name = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
ModelName = Annotated[str, Field(max_length=256, pattern=r"^[^-\s]\S*$")]
Seconds = Annotated[int, Field(ge=1, le=86400)]
# Open-ended, because no schema type admits both `cpu: 0.5` and `cpu: 500m`, as a pod does.
Quantities = Annotated[
    Json,
    WithJsonSchema(
        {
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": True,
            "properties": {GPU_RESOURCE: {**_INT_OR_STRING, "description": "GPUs in each pod."}},
        }
    ),
]
Amount = Annotated[
    int | str, WithJsonSchema({**_INT_OR_STRING, "minimum": 0, "pattern": "^(100|[1-9]?[0-9])%$"})
]


class SecretKeyRef(Section):
    name: Name
    """Name of a Secret in this namespace."""
    key: str = Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """Key within the Secret."""


class Model(Section):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!(has(self.claimName) && has(self.volumeName))",
                "set claimName or volumeName, not both",
            ),
            (
                "!has(self.path) || has(self.claimName) || has(self.volumeName)",
                "path is a folder on a volume: set claimName or volumeName too",
            ),
            (
                "!has(self.path) || !('..' in self.path.split('/'))",
                "path must stay within the volume: remove '..'",
            ),
            (
                "!(has(self.claimName) || has(self.volumeName)) || !(has(self.revision)"
                " || has(self.endpoint) || has(self.tokenSecretRef) || has(self.cacheVolumeName))",
                "revision, endpoint, tokenSecretRef and cacheVolumeName are for weights from the"
                " hub: remove them, or remove claimName and volumeName",
            ),
        )
    )

    name: ModelName
    """Hub id of the model. Clients ask for this name, or for one of servedNames."""
    served_names: list[ModelName] = Field(default=[], max_length=32)
    """Further names that clients may ask for."""
    claim_name: Name | None = None
    """Read the weights from this PersistentVolumeClaim instead of the hub."""
    volume_name: Name | None = None
    """Read the weights from this volume of podTemplate instead of the hub."""
    path: str | None = Field(default=None, max_length=1024)
    """Folder of the weights within the claim or volume. Its root if unset."""
    revision: str | None = Field(default=None, min_length=1, max_length=256)
    """Hub branch, tag or commit. Name a commit to keep all groups on the same weights."""
    token_secret_ref: SecretKeyRef | None = None
    """Hub access token."""
    endpoint: str | None = Field(default=None, max_length=1024, pattern=r"^https?://\S+$")
    """URL of a hub mirror."""
    cache_volume_name: Name | None = None
    """Writable volume of podTemplate that keeps hub downloads beyond a pod's life.
    If unset, each pod downloads into an emptyDir."""


class Gang(Section):
    queue: Name = "default"
    """Volcano queue."""
    scheduler_name: Name = "volcano"
    """Name under which the Volcano scheduler runs."""


class Group(Section):
    size: int = Field(default=1, ge=1, le=64)
    """Pods in a group. The tensor-parallel size is size times ranksPerPod."""
    ranks_per_pod: int | None = Field(default=None, ge=1, le=64)
    """Ranks in each pod. If unset, the pod's nvidia.com/gpu limit, or 1 without one."""
    topology_key: str | None = Field(default=None, min_length=1, max_length=317)
    """Node label, such as a rack or zone, whose value all pods of a group must share."""
    gang: Gang | None = None
    """Schedule each group all at once, through a Volcano PodGroup."""
    placement_seconds: Seconds = 300
    """How long a half-placed group holds its nodes before it lets go and tries again."""


class Resources(Section):
    limits: Quantities = Field(default={})
    """Most that the container may use."""
    requests: Quantities = Field(default={})
    """What the scheduler sets aside for the container."""


class EnvVar(Section):
    name: str = Field(min_length=1)
    """Name of the variable."""
    value: str | None = None
    """Its value."""
    value_from: Opaque | None = None
    """Source of its value, as in a container's env."""


class Engine(Section):
    image: str | None = Field(default=None, min_length=1)
    """Engine image. If unset, the operator's default when the revision is first rolled out."""
    max_model_len: int | None = Field(default=None, ge=1)
    """Most tokens in a prompt and its answer. The model's own limit if unset."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Data type of weights and activations."""
    args: list[Annotated[str, Field(max_length=16384)]] = Field(
        default=[],
        max_length=128,
        json_schema_extra=rules(
            (
                f"self.all(a, !(a.split('=', 2)[0].replace('_', '-') in {RESERVED_FLAGS}))",
                f"the operator sets {', '.join(RESERVED_FLAGS)}: use group.size,"
                " group.ranksPerPod, recovery and rollout.drainSeconds instead",
            )
        ),
    )
    """Further flags for `oarlock serve`, one word an item."""
    resources: Resources = Resources()
    """Resources of each pod's engine container."""
    env: list[EnvVar] = Field(default=[])
    """Further environment variables of the engine container."""
    api_key_secret_ref: SecretKeyRef | None = None
    """API key that clients must send. A changed key takes effect without a restart."""
    tls_secret_name: Name | None = None
    """Secret with tls.crt and tls.key for serving HTTPS. A renewal needs no restart."""


class Recovery(Section):
    restart_policy: Literal["InPlace", "RecreateGroup"] = "InPlace"
    """InPlace restarts ranks within their pods and replaces single workers, so streams go on.
    RecreateGroup replaces every pod of the group at any failure."""
    frozen_seconds: Seconds = 3
    """A rank with no beat and no CPU time for this long is Frozen."""
    stalled_seconds: Seconds = 10
    """A step that no rank advances for this long is Stalled. Slow steps stretch it."""
    unreachable_seconds: Seconds = 3
    """A pod that its peers do not hear for this long is Unreachable, and is lost once the
    operator has not reached it for as long."""
    node_lost_seconds: int = Field(default=20, ge=15, le=86400)
    """A silent pod that no peer can speak for is lost when its node's Lease has stood still
    for this long. Kubelets renew every 10 seconds."""
    recovery_seconds: Seconds = 120
    """How long requests wait for a recovery, and how long a restart in place may take."""
    rendezvous_seconds: Seconds = 300
    """How long members may take to find each other once all their pods run."""
    max_backoff_seconds: Seconds = 300
    """Longest wait before a group that keeps failing is recreated."""
    avoid_node_seconds: int = Field(default=600, ge=0, le=86400)
    """How long new pods keep off a node that was lost, or had three failures in this time."""


class Rollout(Section):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!(string(self.maxSurge) in ['0', '0%'] && string(self.maxUnavailable) in ['0', '0%'])",
                "maxSurge and maxUnavailable cannot both be 0: no group could be replaced",
            )
        )
    )

    max_surge: Amount = 1
    """Groups above replicas during a rollout: a number, or a percentage rounded up."""
    max_unavailable: Amount = 0
    """Groups below replicas during a rollout: a number, or a percentage rounded down."""
    partition: int = Field(default=0, ge=0)
    """Groups that stay on the previous revision. The others are the canaries."""
    drain_seconds: Seconds = 600
    """How long a group that is going away may take to finish its answers."""
    node_drain_seconds: int = Field(default=300, ge=0, le=86400)
    """How long a group on a cordoned node waits for room elsewhere before it drains anyway."""


class InferencePool(Section):
    endpoint_picker_name: Name
    """Service of the pool's endpoint picker."""
    endpoint_picker_port: int = Field(default=9002, ge=1, le=65535)
    """Port of that Service."""
    failure_mode: Literal["FailOpen", "FailClose"] = "FailOpen"
    """Whether the gateway goes on routing while the picker is down."""


class Network(Section):
    api_from: list[Opaque] | None = None
    """NetworkPolicy peers that may reach the API port. Anyone if unset; nobody if empty."""
    inference_pool: InferencePool | None = None
    """Create a Gateway API InferencePool, named as this resource, of the serving leaders."""


class Spec(Section):
    """A model, and the tensor-parallel groups that serve it."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.group) || !has(self.group.ranksPerPod) || !has(self.engine)"
                " || !has(self.engine.resources) || !has(self.engine.resources.limits)"
                f" || !has({_GPU_LIMIT})"
                f" || int({_GPU_LIMIT})"
                " in [0, self.group.ranksPerPod]",
                f"group.ranksPerPod must equal the {GPU_RESOURCE} limit, or GPUs would sit idle"
                " or be shared: remove ranksPerPod to follow the limit",
            ),
            (
                f"!has(self.group) || self.replicas * self.group.size <= {MAX_PODS}",
                f"replicas times group.size must be at most {MAX_PODS}",
            ),
        )
    )

    model: Model
    """The model and where its weights come from."""
    replicas: int = Field(default=1, ge=0, le=MAX_GROUPS)
    """Number of groups. Each serves the whole model."""
    group: Group = Group()
    """Shape and placement of each group."""
    engine: Engine = Engine()
    """The engine container."""
    recovery: Recovery = Recovery()
    """How failures are detected and healed."""
    rollout: Rollout = Rollout()
    """How groups are replaced and drained."""
    network: Network = Network()
    """Who reaches the API, and through what."""
    pod_template: Opaque = Field(default={})
    """Pod metadata and spec, merged over the generated pod as Kubernetes merges: containers,
    volumes and env by name. The engine's container is named `engine`."""
