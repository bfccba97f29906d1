"""Renders a spec into the pod template that all members of its groups share."""

from oarlock_operator.manifests.merge import SpecError, merge
from oarlock_operator.manifests.names import (
    API_PORT,
    APP_LABEL,
    CONTAINER,
    MASTER_PORT,
    PROBE_PORT,
    SCHEME_ANNOTATION,
    Owner,
    Settings,
    digest,
)
from oarlock_operator.spec.base import Json, Section
from oarlock_operator.spec.resource import GPU_RESOURCE, Gang, Model, Spec

# Time for every node's proxy to learn that a leader has left the Service.
SHUTDOWN_DELAY_S = 5
_EXIT_MARGIN_S = 10
# The parts of a spec that reach a pod. Changing any other replaces no group.
_ROLLED: Json = {
    "model": True,
    "engine": True,
    "pod_template": True,
    "group": {"size", "ranks_per_pod", "topology_key", "gang"},
    "recovery": {
        "restart_policy",
        "frozen_seconds",
        "stalled_seconds",
        "unreachable_seconds",
        "recovery_seconds",
    },
    "rollout": {"drain_seconds"},
}


class Revision(Section):
    """All that is needed to make a group again, whatever the spec or the operator has become."""

    template: Json
    size: int
    ranks_per_pod: int
    in_place: bool
    topology_key: str | None = None
    gang: Gang | None = None


def revision_name(owner: Owner, spec: Spec) -> str:
    # Without defaults, so that a field added by a later operator changes no name.
    chosen = spec.model_dump(include=_ROLLED, exclude_defaults=True)
    return f"{owner.name}-{digest({k: v for k, v in chosen.items() if v}, length=8)}"


def render(spec: Spec, settings: Settings) -> Revision:
    if unknown := spec.pod_template.keys() - {"metadata", "spec"}:
        raise SpecError(f"podTemplate holds only metadata and spec, not {', '.join(sorted(unknown))}")
    template = merge(_generated_template(spec, settings), spec.pod_template)
    try:
        pod = template["spec"]
        container = next(c for c in pod["containers"] if c["name"] == CONTAINER)
        volumes = {volume["name"] for volume in pod["volumes"]}
    except KeyError as error:
        raise SpecError(f"podTemplate may not remove {error}") from error
    for name in (spec.model.volume_name, spec.model.cache_volume_name):
        if name and name not in volumes:
            raise SpecError(f"model names the volume {name}, which podTemplate.spec.volumes lacks")
    for other in pod["containers"]:
        if "image" not in other:
            raise SpecError(
                f"podTemplate's container {other['name']} has no image; "
                f"the engine's container is named {CONTAINER}"
            )
    ranks_per_pod = _ranks_per_pod(spec, container)
    container.setdefault("command", _command(spec, ranks_per_pod))
    pod["restartPolicy"] = "Never"  # Only the operator replaces a supervisor.
    return Revision(
        template=template,
        size=spec.group.size,
        ranks_per_pod=ranks_per_pod,
        in_place=spec.recovery.restart_policy == "InPlace",
        topology_key=spec.group.topology_key,
        gang=spec.group.gang,
    )


def _ranks_per_pod(spec: Spec, container: Json) -> int:
    limit = str(container.get("resources", {}).get("limits", {}).get(GPU_RESOURCE, 0))
    if not limit.isdecimal():
        raise SpecError(f"the {GPU_RESOURCE} limit must be a whole number, not {limit}")
    gpus, asked = int(limit), spec.group.ranks_per_pod
    if gpus and asked and asked != gpus:
        raise SpecError(f"group.ranksPerPod is {asked}, but each pod has {gpus} GPUs: remove ranksPerPod")
    return asked or gpus or 1


def _literal(text: str) -> str:
    """Keeps the kubelet from expanding $(NAME) in a user's text."""
    return text.replace("$", "$$")


def _command(spec: Spec, ranks_per_pod: int) -> list[str]:
    """The variables in it are set for each pod, by `member_pod`."""
    model, engine, recovery = spec.model, spec.engine, spec.recovery
    source = model.name
    if model.claim_name or model.volume_name:
        source = f"/models/{(model.path or '').strip('/')}".rstrip("/")
    flags = {
        "host": "::",
        "port": API_PORT,
        "probe-port": PROBE_PORT,
        "tensor-parallel-size": spec.group.size * ranks_per_pod,
        "nnodes": spec.group.size,
        "node-rank": "$(GROUP_MEMBER)",
        "master-addr": "$(GROUP_LEADER)",
        "master-port": MASTER_PORT,
        "incarnation": "$(GROUP_INCARNATION)",
        "revision": model.revision and _literal(model.revision),
        "max-model-len": engine.max_model_len,
        "dtype": engine.dtype,
        "restart-policy": recovery.restart_policy,
        "frozen-timeout": recovery.frozen_seconds,
        "stalled-timeout": recovery.stalled_seconds,
        "unreachable-timeout": recovery.unreachable_seconds,
        "recovery-timeout": recovery.recovery_seconds,
        "shutdown-timeout": spec.rollout.drain_seconds,
        "shutdown-delay": SHUTDOWN_DELAY_S,
        "api-key-file": engine.api_key_secret_ref and "/etc/oarlock/api-key/key",
        "ssl-certfile": engine.tls_secret_name and "/etc/oarlock/tls/tls.crt",
        "ssl-keyfile": engine.tls_secret_name and "/etc/oarlock/tls/tls.key",
        "log-format": "json",
        "termination-log": "/dev/termination-log",
    }
    return [
        *("oarlock", "serve", _literal(source)),
        *("--served-model-name", *map(_literal, dict.fromkeys([model.name, *model.served_names]))),
        *(f"--{flag}={value}" for flag, value in flags.items() if value is not None),
    ]


def _storage(spec: Spec, settings: Settings) -> tuple[list[Json], list[Json]]:
    """The pod's volumes, and the engine's mounts."""
    model, engine = spec.model, spec.engine
    volumes: list[Json] = []
    mounts: list[Json] = []

    def mount(name: str, path: str, source: Json | None, *, read_only: bool = True) -> None:
        if source:
            volumes.append({"name": name, **source})
        mounts.append({"name": name, "mountPath": path, "readOnly": read_only})

    mount("tmp", "/tmp", {"emptyDir": {}}, read_only=False)
    mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}, read_only=False)
    if model.cache_volume_name:
        mount(model.cache_volume_name, "/cache", None, read_only=False)
    else:
        mount("cache", "/cache", {"emptyDir": {}}, read_only=False)
    if model.claim_name:
        claim = {"claimName": model.claim_name, "readOnly": True}
        mount("models", "/models", {"persistentVolumeClaim": claim})
    if model.volume_name:
        mount(model.volume_name, "/models", None)
    # Whole volumes: the kubelet never updates a subPath mount or a variable.
    if key := engine.api_key_secret_ref:
        secret = {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}
        mount("api-key", "/etc/oarlock/api-key", {"secret": secret})
    if engine.tls_secret_name:
        mount("tls", "/etc/oarlock/tls", {"secret": {"secretName": engine.tls_secret_name}})
    if settings.ca_configmap:
        mount("ca-bundle", "/etc/oarlock/ca", {"configMap": {"name": settings.ca_configmap}})
    return volumes, mounts


def _environment(model: Model, settings: Settings) -> list[Json]:
    values = {"HOME": "/tmp", "TMPDIR": "/tmp", "HF_HOME": "/cache"}
    if model.endpoint:
        values["HF_ENDPOINT"] = _literal(model.endpoint)
    if settings.ca_configmap:
        values |= dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"], "/etc/oarlock/ca/ca.crt")
    env: list[Json] = [{"name": name, "value": value} for name, value in values.items()]
    if model.token_secret_ref:
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model.token_secret_ref.to_json()}})
    return env


def _probe(path: str, period_s: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": PROBE_PORT},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _generated_template(spec: Spec, settings: Settings) -> Json:
    engine = spec.engine
    volumes, mounts = _storage(spec, settings)
    container = {
        "name": CONTAINER,
        "image": engine.image or settings.engine_image,
        "args": engine.args,
        "env": merge(_environment(spec.model, settings), [v.to_json() for v in engine.env], "engine.env"),
        "ports": [
            {"name": "http", "containerPort": API_PORT},
            {"name": "probe", "containerPort": PROBE_PORT},
        ],
        "resources": engine.resources.to_json(),
        "volumeMounts": mounts,
        "startupProbe": _probe("/livez", 1, 600),
        # A supervisor that fails this cannot drain either.
        "livenessProbe": _probe("/livez", 5, 6) | {"terminationGracePeriodSeconds": 1},
        "readinessProbe": _probe("/readyz", 1, 3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    if settings.pull_policy and not engine.image:
        container["imagePullPolicy"] = settings.pull_policy
    return {
        "metadata": {
            "labels": {APP_LABEL: "oarlock-engine"},
            "annotations": {
                "kubectl.kubernetes.io/default-container": CONTAINER,
                SCHEME_ANNOTATION: "https" if engine.tls_secret_name else "http",
            },
        },
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": spec.rollout.drain_seconds + SHUTDOWN_DELAY_S + _EXIT_MARGIN_S,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
            "containers": [container],
            "volumes": volumes,
        },
    }
