"""The CustomResourceDefinition, derived from the models."""

from pydantic import BaseModel

from oarlock_operator.spec.base import GROUP, KIND, PLURAL, VERSION, Json, rules
from oarlock_operator.spec.resource import Spec
from oarlock_operator.spec.status import Status

# A pod's host name has 63 characters, and the operator appends "-GROUP-MEMBER-SUFFIX".
MAX_NAME_LENGTH = 48

_COLUMNS = [
    ("Model", "string", ".spec.model.name"),
    ("Ready", "integer", ".status.readyReplicas"),
    ("Desired", "integer", ".spec.replicas"),
    ("Status", "string", '.status.conditions[?(@.type=="Ready")].reason'),
    ("Restarts", "integer", ".status.restarts"),
    ("Last Failure", "string", ".status.lastFailure"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def structural_schema(model: type[BaseModel], *, defaults: bool) -> Json:
    """The model's JSON schema in the form Kubernetes takes: no references, unions or titles."""
    root = model.model_json_schema()
    definitions = root.pop("$defs")

    def convert(node: Json) -> Json:
        node = dict(node)
        if "anyOf" in node:  # Only ever "X or null", and an absent field stands for null.
            node = node.pop("anyOf")[0] | node
        if "$ref" in node:
            node = definitions[node.pop("$ref").rpartition("/")[2]] | node
        node.pop("title", None)
        if not defaults or not isinstance(node.get("default"), int | str):
            node.pop("default", None)
        if "description" in node:
            node["description"] = " ".join(node["description"].split())
        if "properties" in node:
            node["properties"] = {k: convert(v) for k, v in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if key in node:
                node[key] = convert(node[key])
        return node

    return convert(root)


def custom_resource_definition() -> Json:
    schema = {
        "type": "object",
        "description": "Serves a model from tensor-parallel groups of pods, behind one Service.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": structural_schema(Spec, defaults=True),
            # kstatus takes a resource with no observedGeneration for a finished one.
            "status": structural_schema(Status, defaults=False) | {"default": {"observedGeneration": 0}},
        },
        **rules(
            (
                f"size(self.metadata.name) <= {MAX_NAME_LENGTH}",
                f"the name must have at most {MAX_NAME_LENGTH} characters: pod names extend it",
            ),
            (
                "self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
                "the name must start with a letter and have no dots: it also names a Service",
            ),
        ),
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS
        ],
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["idep"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {"group": GROUP, "names": names, "scope": "Namespaced", "versions": [version]},
    }
