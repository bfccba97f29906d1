"""Labels, ports and names, and the operator's settings that reach manifests."""

import base64
import hashlib
import json
from dataclasses import dataclass

from oarlock_operator.spec.base import API_VERSION, GROUP, KIND, Json

DEPLOYMENT_LABEL = f"{GROUP}/deployment"
GROUP_LABEL = f"{GROUP}/group"
MEMBER_LABEL = f"{GROUP}/member"
REVISION_LABEL = f"{GROUP}/revision"
INCARNATION_LABEL = f"{GROUP}/incarnation"
# Shared by a leader and all the workers that it ever has. A recreated group gets a new one.
ATTEMPT_LABEL = f"{GROUP}/attempt"
# On the leaders that clients are sent to. It comes off before a leader is deleted.
SERVING_LABEL = f"{GROUP}/serving"
AVOIDS_ANNOTATION = f"{GROUP}/avoids"
SCHEME_ANNOTATION = f"{GROUP}/scheme"  # For whoever scrapes the API port.
APP_LABEL = "app.kubernetes.io/name"

CONTAINER = "engine"
API_PORT = 8000
PROBE_PORT = 8001
MASTER_PORT = 29501
SECRET_KEY = "key"


@dataclass(frozen=True)
class Settings:
    """The operator's own flags. Those for the engine reach only revisions rendered later."""

    engine_image: str
    operator_namespace: str
    pull_policy: str | None = None
    pull_secrets: tuple[str, ...] = ()
    ca_configmap: str | None = None


def digest(*parts: object, length: int = 5) -> str:
    hashed = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
    return base64.b32encode(hashed).decode().lower()[:length]


@dataclass(frozen=True)
class Owner:
    """One InferenceDeployment. Names derive from it, so repeating a creation creates nothing."""

    name: str
    namespace: str
    uid: str

    def reference(self) -> Json:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def metadata(self, name: str, labels: dict[str, str] | None = None) -> Json:
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels() | (labels or {}),
            "ownerReferences": [self.reference() | {"controller": True, "blockOwnerDeletion": True}],
        }

    def labels(self) -> dict[str, str]:
        return {DEPLOYMENT_LABEL: self.name}

    def serving_labels(self) -> dict[str, str]:
        return self.labels() | {MEMBER_LABEL: "0", SERVING_LABEL: "true"}

    def suffix(self, incarnation: int) -> str:
        return digest(self.uid, incarnation)

    def pod_name(self, group: int, member: int, incarnation: int) -> str:
        return f"{self.name}-{group}-{member}-{self.suffix(incarnation)}"

    def group_name(self, group: int, incarnation: int) -> str:
        return f"{self.name}-{group}-{self.suffix(incarnation)}"

    def secret_name(self, group: int) -> str:
        return self.group_name(group, 0)
