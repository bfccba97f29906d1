"""What the person on call can do about each reason. docs/runbook.md has the long form."""

ADVICE = {
    "Unschedulable": "Add nodes or free some, or lower engine.resources.",
    "HalfPlaced": "Add nodes, or set group.gang so that groups are placed whole.",
    "NoRoomToSurge": "Add room for one group, or set rollout.maxUnavailable to 1.",
    "NoRoomToMove": "Add room for one group, or uncordon the node.",
    "ImageMissing": "Check engine.image and the pull secrets.",
    "ClaimMissing": "Create the claim, or correct model.claimName.",
    "SecretMissing": "Create the Secret or key, or correct the reference to it.",
    "ContainerError": "Check engine.env and podTemplate.",
    "StartRefused": "Correct model, engine.args or engine.resources.",
    "OutOfMemory": "Raise engine.resources.limits.memory, or lower engine.maxModelLen.",
    "RendezvousTimeout": "Check DNS and any NetworkPolicy that limits the pods' egress.",
    "NodeLost": "Check the node's power and network.",
    "Unreachable": "Check the network between the group's nodes.",
    "Raised": "The traceback is in status.failures.",
    "Stalled": "The rank's stack is in the pod's log.",
    "NameTaken": "Delete that object, or give this resource another name.",
    "CrdMissing": "Install its CRD, or remove the field that asks for it.",
}


def with_advice(reason: str, message: str) -> str:
    return f"{message.strip().rstrip('.')}. {ADVICE.get(reason, '')}".strip()
