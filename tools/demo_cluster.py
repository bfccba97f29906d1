"""Install oarlock on a cluster, harm a group while it answers, and show what happens: make demo-cluster."""

import itertools
import signal
import time
from collections.abc import Callable

from support.cluster import ROOT, connect, installed, machines, until
from support.deployment import PROMPT, Deployment


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def answer_through(chat: Deployment, what: str, fault: Callable[[], object]) -> None:
    say(f"Streaming an answer, while {what}")
    restarts = chat.status()["restarts"]
    stream, shown = chat.stream(200).flows(), 0
    print(PROMPT, end="")
    fault()
    while stream.open or shown < len(stream.text):
        time.sleep(0.05)
        new = stream.text[shown:]
        shown += len(new)
        print(new, end="", flush=True)
    if stream.error:
        raise SystemExit(f"\nThe stream failed: {stream.error}")
    until("the failure in status", lambda: chat.status()["restarts"] > restarts)
    pause_s = max(later - earlier for earlier, later in itertools.pairwise(stream.arrivals))
    print(f"\n\nThe stream went on; its longest pause was {pause_s:.1f} s.")
    print(chat.ready().cluster.kubectl("get", "idep,pods", "--output=wide"))


def main() -> None:
    say("helm install oarlock charts/oarlock")
    with connect() as connected, installed(connected) as system, system.new_namespace("demo") as cluster:
        say("kubectl apply -f examples/")
        print(cluster.kubectl("apply", "--filename", ROOT / "examples"))
        chat = Deployment(cluster, "chat").ready()
        print(cluster.kubectl("get", "idep,pods", "--output=wide"))

        answer_through(chat, "rank 1 is killed", lambda: chat.signal_rank(1, signal.SIGKILL))
        if cluster.throw_away:
            node = chat.member(1)["spec"]["nodeName"]
            answer_through(chat, f"{node} loses power", lambda: machines("stop", node))

        say("kubectl events --for idep/chat")
        print(cluster.kubectl("events", "--for=idep/chat"))


if __name__ == "__main__":
    main()
