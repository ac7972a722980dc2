"""The first reason found against a call. It is kept, since the call's own code may catch what is raised."""

from graphreplay.reasons import Reason, Refusal, reason_here


class Refusals:
    """With `stop`, each one also raises Refusal."""

    def __init__(self, stop: bool) -> None:
        self.stop = stop
        self.first: Reason | None = None

    def add(self, reason: Reason | None) -> None:
        self.first = self.first or reason
        if self.stop and reason is not None and self.first is not None:
            raise Refusal(self.first)

    def __call__(self, kind: str, message: str) -> None:
        self.add(self.first or reason_here(kind, message))
