"""What a verdict on memory says about the overflow to disk, which did not save the job."""

from elbowroom.journal.reader import Journal
from elbowroom.units import format_size


def overflow_evidence(journal: Journal) -> list[str]:
    overflow = journal.last("overflow")
    if not overflow:
        return []
    if not overflow["folder"]:
        return [f"memory could not overflow to disk: {overflow['why_not']}"]
    moved = f"{format_size(overflow['peak_bytes'])} overflowed to {overflow['folder']}"
    if overflow["ran_out"]:
        return [f"{moved}, which then had no more room to spare"]
    if obstacle := overflow.get("obstacle"):
        return [f"a process's memory could not be moved to disk, because {obstacle}"]
    return [f"{moved}; shared and locked memory cannot be moved"] if overflow["peak_bytes"] else []


def overflow_fixes(journal: Journal) -> list[str]:
    overflow = journal.last("overflow")
    if overflow and overflow["ran_out"]:
        return ["or give memory a roomier local disk to overflow to: --overflow DIR"]
    return []
