"""What the spec and the status share: the resource's names, and how fields reach the schema."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, WithJsonSchema
from pydantic.alias_generators import to_camel

GROUP = "oarlock.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceDeployment"
PLURAL = "inferencedeployments"

Json = dict[str, Any]
# A Kubernetes type that is passed on as written; the API server checks it where it lands.
Opaque = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Section(BaseModel):
    """Snake case in Python, camel case in the cluster, and documented by its docstrings."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def rules(*checks: tuple[str, str]) -> Json:
    """CEL rules for the API server, each with the message that its author sees."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in checks]}
