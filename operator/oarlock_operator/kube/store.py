"""What the cluster holds, fed by watches, by lists and by the answers to the operator's writes.

Those sources overtake each other, so a resource version decides which is newer. Taking in the
answers means that no pass acts on a view that lacks the previous pass's work.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from oarlock_operator.spec.base import KIND, Json

Key = tuple[str, str | None, str]  # Kind, namespace, name.


@dataclass(frozen=True, slots=True)
class _Entry:
    version: int
    owner: str | None = None
    value: object = None  # None marks a deleted object, until the next list.


def key_of(body: Json) -> Key:
    return body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"]


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def owner_of(body: Json) -> str | None:
    """The uid of the InferenceDeployment that the object is, or is controlled by."""
    if body["kind"] == KIND:
        return str(body["metadata"]["uid"])
    references = body["metadata"].get("ownerReferences", [])
    return next((r["uid"] for r in references if r["kind"] == KIND and r.get("controller")), None)


class Store:
    def __init__(
        self, digest: Callable[[Json], object], changed: Callable[[Key, str | None, object], None]
    ) -> None:
        """`digest` keeps what matters of an object. `changed` gets its key, owner and new digest."""
        self._digest = digest
        self._changed = changed
        self._entries: dict[Key, _Entry] = {}
        self._owned: dict[str, dict[Key, object]] = {}

    def owners(self) -> list[str]:
        return list(self._owned)

    def owned_by(self, uid: str) -> dict[Key, object]:
        return self._owned.get(uid, {})

    def put(self, body: Json, *, certain: bool = False) -> None:
        """`certain` is for an object just read, which a watch reports deleted once it loses its label."""
        key, version = key_of(body), version_of(body)
        known = self._entries.get(key)
        if known is None or version > known.version or (certain and known.value is None):
            self._set(key, _Entry(version, owner_of(body), self._digest(body)))

    def remove(self, key: Key, version: int | None = None) -> None:
        known = self._entries.get(key, _Entry(0))
        if version is None or version >= known.version:
            self._set(key, _Entry(version or known.version))

    def replace(self, kind: str, namespace: str | None, bodies: Iterable[Json], version: int) -> None:
        """Takes in a full list, which is the only sign of deletions that a broken watch missed."""
        listed = set()
        for body in bodies:
            listed.add(key_of(body))
            self.put(body)
        for key, entry in list(self._entries.items()):
            if (
                key[0] == kind
                and namespace in (None, key[1])
                and key not in listed
                and entry.version <= version
            ):
                if entry.value is None:
                    del self._entries[key]
                else:
                    self.remove(key, version)

    def _set(self, key: Key, entry: _Entry) -> None:
        old = self._entries.get(key, _Entry(0))
        self._entries[key] = entry
        if (old.owner, old.value) == (entry.owner, entry.value):
            return
        if old.owner and old.owner != entry.owner:
            del self._owned[old.owner][key]
            if not self._owned[old.owner]:
                del self._owned[old.owner]
            self._changed(key, old.owner, None)
        if entry.owner:
            self._owned.setdefault(entry.owner, {})[key] = entry.value
        self._changed(key, entry.owner, entry.value)
