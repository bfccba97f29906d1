"""Writes the CRD and its reference page: `python -m oarlock_operator.spec.generate`."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from oarlock_operator.spec.base import Json
from oarlock_operator.spec.crd import custom_resource_definition

_NOTICE = "Generated from operator/oarlock_operator/spec by `make generate`. Do not edit."
_INTRODUCTION = f"""\
<!-- {_NOTICE} -->
# InferenceDeployment

`oarlock.dev/v1alpha1`, short name `idep`. `kubectl explain idep.spec` prints the same text, and
[operator.md](operator.md) says how the fields act together. Only `model.name` is required:

```yaml
apiVersion: oarlock.dev/v1alpha1
kind: InferenceDeployment
metadata: {{name: chat}}   # clients use the Service chat, port 8000
spec:
  model: {{name: HuggingFaceTB/SmolLM2-135M-Instruct}}
```
"""


def generated_files() -> dict[str, str]:
    """The text of each generated file, by its path in the repository."""
    crd = custom_resource_definition()
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    return {
        "crds/inferencedeployments.yaml": f"# {_NOTICE}\n{yaml.dump(crd, Dumper=_Dumper)}",
        "docs/resource.md": _reference(schema),
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _reference(schema: Json) -> str:
    lines = [_INTRODUCTION]
    for part in ("spec", "status"):
        lines += [f"## {part}", "", "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [*_rows(schema["properties"][part], ""), ""]
    lines += ["## What the API server refuses", "", "| Where | Message |", "|---|---|"]
    return "\n".join([*lines, *_refusals(schema, ""), ""])


def _rows(node: Json, prefix: str) -> Iterator[str]:
    for name, field in node.get("properties", {}).items():
        default = f"`{field['default']}`" if "default" in field else ""
        if name in node.get("required", []):
            default = "required"
        yield f"| `{prefix}{name}` | {_type(field)} | {default} | {field['description']} |"
        yield from _rows(field.get("items", field), f"{prefix}{name}{'[]' * ('items' in field)}.")


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    if "maximum" in field:
        return f"{field['minimum']} to {field['maximum']}"
    return str(field.get("format") or field.get("type", "integer or string"))


def _refusals(node: Json, path: str) -> Iterator[str]:
    for rule in node.get("x-kubernetes-validations", []):
        yield f"| `{path or 'metadata.name'}` | {rule['message']} |"
    for name, field in node.get("properties", {}).items():
        yield from _refusals(field, f"{path}.{name}".lstrip("."))


if __name__ == "__main__":
    for file, text in generated_files().items():
        Path(file).write_text(text)
