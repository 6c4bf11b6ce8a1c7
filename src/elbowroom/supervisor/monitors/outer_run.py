"""Tells a `run` inside the job which options this run has; entry/nesting.py is the other end."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from elbowroom.supervisor.core.part import Part
from elbowroom.supervisor.options import OPTIONS

if TYPE_CHECKING:
    from elbowroom.protocol.messages import Message, OptionsReply
    from elbowroom.supervisor.core.run import Run

# The name is not handed down: supervisors that share one are taken for the nodes of one job.
INHERITED = [option for option in OPTIONS if option.name != "name"]


class OuterRun(Part):
    """Answers an inner run that asks for this one's options."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_message(self, message: Message, pid: int) -> OptionsReply | None:
        if message["type"] != "options":
            return None
        import shlex

        options = dict(vars(self.run.options))
        if options["on_full"] and self.run.cwd:  # it deletes, so its relative paths must keep their meaning
            options["on_full"] = f"cd {shlex.quote(self.run.cwd)} || exit\n{options['on_full']}"
        return {"options": options, "variables": {each.name: os.environ.get(each.variable) for each in INHERITED}}
