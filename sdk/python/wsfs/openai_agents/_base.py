"""What the parts of a session share."""

from __future__ import annotations

from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.types import User

from ._machine import Machine
from ._options import SnapdSandboxSessionState


class SessionPart(BaseSandboxSession):
    # The framework replaces `state` with copies, so nothing else may keep a reference to it.
    state: SnapdSandboxSessionState

    def __init__(self, state: SnapdSandboxSessionState, machine: Machine) -> None:
        self.state, self._machine = state, machine


def user_name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user or None
