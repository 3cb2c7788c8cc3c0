"""Generates docs/states.md."""

from collections import defaultdict

from slipway.ledger.submissions.transitions import TRANSITIONS

_PAGE = """# A submission's states

```mermaid
stateDiagram-v2
{arrows}
```

The diagram shows the events that change a status. A teardown, a deactivation or the sweeper first starts a cleanup. The
status then stays until the pods and the service are gone, except that a pending submission fails at once. A deployed
submission can be redeployed only during such a cleanup.
[The API for portals](portal.md#the-report) says what each status means.

| Event | By | From |
| --- | --- | --- |
{rows}

`make docs` generates this page from the table in `ledger/submissions/transitions.py`.
"""


def states_page():
    arrows, sources = defaultdict(list), defaultdict(list)
    for source, event, target, actor, _ in TRANSITIONS:
        sources[event, actor].append(f"`{source}`" if source else "nothing")
        if source is not target:
            arrows[source or "[*]", target].append(event)
    return _PAGE.format(
        arrows="\n".join(
            f"  {source} --> {target}: {', '.join(events)}" for (source, target), events in arrows.items()
        ),
        rows="\n".join(f"| {event} | the {actor} | {', '.join(each)} |" for (event, actor), each in sources.items()),
    )


if __name__ == "__main__":
    print(states_page(), end="")
