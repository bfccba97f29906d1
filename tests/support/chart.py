import yaml

from support.cluster import CHART, run


def render(values=None, namespace="oarlock-system"):
    """The chart's objects."""
    text = run(
        "helm", "template", CHART, "--namespace", namespace, "--values=-", stdin=yaml.safe_dump(values or {})
    )
    return [each for each in yaml.safe_load_all(text) if each]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]
