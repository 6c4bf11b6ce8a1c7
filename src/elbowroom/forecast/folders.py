"""Makes up the journal that would have led to a folder of checkpoints, so that a plan can start from either."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from elbowroom.checkpoints import SeenFile, Series, recognise
from elbowroom.checkpoints.drift import Drift
from elbowroom.journal.reader import Journal
from elbowroom.journal.records import DiskRecord, DiskSample, SaveRecord, StartRecord

_SHORTEST_INTERVAL_S = 0.1


def replay_folder(files: Sequence[SeenFile], sample: DiskSample) -> tuple[Journal, bool]:
    """`sample` is of its mount. Also returns whether the files' times tell the pace of the saves."""
    all_series = [Drift().settled(series) for series in recognise(files)]
    main = max(all_series, key=lambda s: (len(s.members) > 1, sum(m.size_bytes for m in s.members)), default=None)
    times = [member.written_at for member in main.members if member.is_whole] if main else []
    is_paced = all(later - earlier >= _SHORTEST_INTERVAL_S for earlier, later in pairwise(times))
    in_series = {file.path for series in all_series for member in series.members for file in member.files}
    others = sorted((file.written_at if is_paced else 0.0, file.size) for file in files if file.path not in in_series)
    other_bytes = [0, *accumulate(size for _, size in others)]
    saves = sorted(
        (save for series in all_series for save in _saves(series, sample["mount"], is_paced)),
        key=lambda save: save["t"],
    )
    room = sample["free_bytes"] + sum(file.size for file in files)
    saved = 0
    for position, save in enumerate(saves, 1):
        saved += save["bytes"]
        # The last save takes in what came after it. Like any single jump, that is counted once and not continued.
        is_last = position == len(saves) or save["t"] == max(times, default=0)
        run = saved + other_bytes[-1 if is_last else bisect_right(others, (save["t"], 1 << 62))]
        save |= {"free_bytes": room - run, "run_bytes": run, "saved_bytes": saved}
    if not saves:
        return Journal([]), is_paced
    paced = [save["t"] for save in saves if main and save["series"] == main.pattern] or [saves[0]["t"]]
    start: StartRecord = {"k": "start", "t": paced[0] - (paced[-1] - paced[0]) / max(1, len(paced) - 1)}
    end: DiskRecord = {**sample, "k": "disk", "t": saves[-1]["t"], "run_bytes": room - sample["free_bytes"]}
    return Journal([start, *saves, end]), is_paced


def _saves(series: Series, mount: str, is_paced: bool) -> list[SaveRecord]:
    whole = [member for member in series.members if member.is_whole]
    return [
        {
            "k": "save",
            "t": (at := member.written_at if is_paced else float(number + 1)),
            "saved_at": at,
            "mount": mount,
            "series": series.pattern,
            "path": member.path,
            "roots": None,
            "step": list(member.step),
            "number": number,
            "kept": number,
            "bytes": member.size_bytes,
            "files": len(member.files),
            "staged": False,
            "certain": series.is_certain and not series.is_ranked,
        }
        for number, member in enumerate(whole, 1)
    ]
