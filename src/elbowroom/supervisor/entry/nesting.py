"""A `run` inside a guarded job takes over from the outer one, so it takes over the outer one's options too.

They are asked for rather than exported: `elbowroom room` changes them while the job runs, and variables would travel on
with every `sbatch`.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, cast

from elbowroom.injob import channel
from elbowroom.supervisor.monitors.outer_run import INHERITED
from elbowroom.supervisor.options import Options

if TYPE_CHECKING:
    from elbowroom.protocol.messages import OptionsReply

_TIMEOUT_S = 10.0


def inherit(options: Options, given_flags: Collection[str]) -> tuple[Options, str | None]:
    """The options with the outer run's filled in, and what the user should be told about that."""
    if not channel.is_guarded():
        return options, None
    outer_run = f"the outer run {os.environ.get('ELBOWROOM_RUN', '')}".strip()
    outer = cast("OptionsReply | None", channel.ask({"type": "options"}, _TIMEOUT_S))
    if not outer or "options" not in outer:
        return options, f"{outer_run} does not answer from here, so its flags do not apply to this run"
    inherited = {}
    for option in INHERITED:
        # A variable that both runs see is no choice of this one's, and the outer run's flag has overruled it.
        has_own_variable = os.environ.get(option.variable) != outer["variables"].get(option.name)
        if option.name not in given_flags and not has_own_variable and option.field in outer["options"]:
            inherited[option.field] = outer["options"][option.field]
    notice = None
    wants_to_act = any(option.name in given_flags for option in INHERITED if option.name != "notify")
    if inherited.get("observe") and wants_to_act:
        notice = f"{outer_run} only observes, so this one does too; ELBOWROOM_OBSERVE=0 lets it act"
    elif remedies := [option.flag for option in INHERITED if option.is_remedy and inherited.get(option.field)]:
        # These allow moving or deleting files, which this command line does not show.
        notice = f"this run takes {' and '.join(remedies)} from {outer_run}"
    return Options(**vars(options) | inherited), notice
