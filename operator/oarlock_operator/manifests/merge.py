"""Kubernetes' strategic merge, for the fields of a pod."""

from typing import Any

# Lists that are merged by a key. Every other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# Their items hold exactly one source, so merging two would give an invalid item.
_ONE_SOURCE = {"volumes", "env"}


class SpecError(ValueError):
    """The spec passed the CRD's checks, but no pod can be made from it."""


def merge(base: Any, patch: Any, path: str = "podTemplate") -> Any:
    if isinstance(base, dict | list) and type(patch) is not type(base):
        raise SpecError(f"{path} must be {'a list' if isinstance(base, list) else 'an object'}")
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for field, value in patch.items():
            if value is None:
                merged.pop(field, None)
            else:
                merged[field] = merge(merged.get(field), value, f"{path}.{field}")
        return merged
    field = path.rpartition(".")[2]
    if not isinstance(base, list) or field not in _MERGE_KEYS:
        return patch
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for item in patch:
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise SpecError(f"every item of {path} needs a {key}")
        below = None if field in _ONE_SOURCE else items.get(item[key])
        items[item[key]] = merge(below, item, f"{path}[{item[key]}]")
    return list(items.values())
