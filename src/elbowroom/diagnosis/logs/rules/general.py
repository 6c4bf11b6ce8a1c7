"""Shortages in words that nobody listed: the name of a resource, next to a way of saying that it ran out."""

from elbowroom.diagnosis.logs.phrases import Around, Phrase
from elbowroom.diagnosis.logs.rules import translated
from elbowroom.diagnosis.logs.rules.model import Context, Rule
from elbowroom.diagnosis.logs.sizes import SIZE, Shortfall
from elbowroom.diagnosis.verdict import Cause

_AMOUNT = r"\(?\d[\d.,]{0,20} ?(?:[kmgt]i?b?|b|bytes|%)?\)?"
_CANNOT = r"(?:unable to|fail(?:s|ed)? to|cannot|can not|can't|could not|couldn't)"
_LACK = (
    r"out of|(?:not|n't|no)(?: have| be| get| find)? enough|insufficient|(?:no|not any) (?:more|free|available)"
    r"|lack of|short of|too little|exhaust(?:ed|s)|exceed(?:s|ed|ing)?|used (?:up|all)|too (?:big|large) for"
    r"|no (?:remaining|usable)|(?:gone|went|is|are) over|(?:due to|because of) excessive"
    rf"|(?:not|n't|too big to|too large to) fit (?:in|into|on)|{_CANNOT} reserve"
    r"|(?<!has )(?<!have )(?<!with )(?:more|larger|bigger|greater) than|no \w{1,12} with (?:enough|sufficient)"
)
_QUALIFIER = (
    r"the|a|an|its|your|all|any|of|on|enough|sufficient|free|available|remaining|usable|total|max|maximum|allowed"
    r"|configured|requested|allocated|allotted|reserved|contiguous|physical|virtual|system|host|cpu|main|work|working"
    r"|heap|job|job's|container|container's|cgroup|node|worker|process|user|hard|local|temp|temporary|scratch|open"
    rf"|gpu|cuda|device|video|and|or|{_AMOUNT}"
)
_GONE = (
    r"exhaust(?:ed|ion)|exceed(?:s|ed)|insufficient|not (?:enough|sufficient)|depleted|used up|r[au]n out|too low"
    r"|(?:usage|use)(?: \S{1,12}){0,3}? "
    r"(?:too high|exceeding|(?:above|over) (?:the |its )?(?:limit|request))"
    r"|(?:not available|unavailable) (?:to|for) alloc\w{0,6}"
    r"|(?:limit|cap|quota)(?: of)?(?: \S{1,20}){0,2}?(?: was| is| has been| being)? (?:reached|hit|exceeded)"
)
_LINK = (
    rf"is|was|are|were|has|have|been|being|usage|use|used|capacity|budget|threshold|pool|available|size|of|{_AMOUNT}"
)
_NEEDS_MORE = (
    rf"|(?:requires?|required|needs?|needed|requested|used|uses) more|too much|{_CANNOT} (?:obtain|acquire|commit)"
)
_MET = "hit|ran|went|unhandled|encountered|got|caught|ran into|due to|because of|error:|reason:|failed:"
_COUNTED = r"|too many|(?:reached|hit)(?: the)? (?:max|maximum|limit)(?: number| on| for)?"


def _short_of(*names: str, before: str = "", after: str = "", unless_after: tuple[str, ...] = ()) -> list[Phrase]:
    """The phrases for running out of these resources. `before` and `after` add ways that suit only them."""
    lead = rf"(?:{_LACK}{before})(?: (?:{_QUALIFIER})){{0,4}} "
    trail = rf"(?: (?:{_LINK})){{0,4}}:? (?:{_GONE}{after})\b"
    return [Around(name, lead=lead, trail=trail, unless_after=unless_after) for name in names]


def _at_the(*limits: str) -> list[Phrase]:
    """A limit by its name, which was met or is too low. One word may say whose it is."""
    lead = r"(?:reach(?:ed|es|ing)|hit|hitting|exceed(?:s|ed|ing)|over)(?: the| its| your| an?)?(?: [\w']{1,12}){0,2} "
    trail = r"(?: (?!limit)[^\s,;]{1,20}){0,5}? (?:reached|exceeded|too low|too small)\b|error\b| error\b"
    return [Around(limit, lead=lead, trail=trail) for limit in limits]


def _ended_for(name: str) -> list[Phrase]:
    """The phrases for a job that a scheduler ended: each site words its own, but all name an action and a use."""
    action = r"(?:killed|evicted|held|on hold|removed|terminated|aborted|stopped)\b[^.;\r\n]{0,40}"
    use = rf"{name} (?:usage|use|limits?|consumption|constraints|pressure|space)"
    return [
        Phrase(f"{action}{reason} {use}", anchor=f"{reason} {name}")
        for reason in ("due to", "due to high", "because of")
    ]


def _advised(cause: Cause, settings: str, *resources: str) -> Rule:
    """A message that gives no reason, but says which setting to raise, or what to get more of."""
    to_raise = r"(?:error|exception)[^\r\n]{0,400}?increas(?:e|ing)(?: the| your| its)? [`'\"-]{0,3}"
    to_get = (
        r"(?:(?:ensure|make sure|check|verify)\b[^.;]{0,30} (?:enough|sufficient|adequate)"
        r"|(?:instance|machine|node|vm|host|runtime|gpu)s?(?: type| size)? with (?:more|larger|a larger)"
        r"|(?:request|requesting|allocate|allocating|ask for) more|(?:please|try to|[.;,:]) ?free up(?: some| more)?)"
        r"(?: free| available)? "
    )
    advice = [Phrase(f"{to_raise}(?:{settings})", anchor="increas"), *(Around(each, lead=to_get) for each in resources)]
    return Rule(cause, "guess", *advice, tag="some-advice")


_32_BITS = ("2 gb", "2 gib", "4 gb", "4 gib", "2147483646", "2147483647", "4294967295", "integer.max_value")
_BEYOND = r"(?:(?:larger|bigger|greater|longer|more) than|exceed(?:s|ed|ing)|too (?:large|big))[^.;:\d]{0,40}"
_CAP = "One file, message or array passed the most that its format can hold."
_SPLIT_IT = "Split it into smaller pieces, or use a format with 64-bit sizes."
_PATH = Phrase(r"(?:^|[\s'\"(])(?:[a-z]:\\|\.{0,2}/)(?=\w)", anchor="")
_NOT_RAM = ("shared", "locked", "replay", "episodic", "local", "constant", "static")

RULES = [
    Rule(
        "inotify",
        "symptom",
        *_short_of("inotify watches", "inotify instances", "file watchers", before=_COUNTED),
        *_at_the("inotify limit", "watch limit", "max_user_watches", "max_user_instances"),
        tag="some-limit",
    ),
    Rule("inodes", "symptom", *_short_of("inodes", "inode"), tag="some-limit", also=("disk",)),
    Rule(
        "locked-memory",
        "symptom",
        *_short_of("locked memory", "memlock", before=_NEEDS_MORE),
        *_at_the("ulimit -l"),
        "{failed|error} * allocate {some|} locked memory\nmemory locking * {not locked|failed}",
        "{could not|cannot|failed to|unable to} lock {the|} {pages|memory}",
        tag="some-limit",
    ),
    Rule("memory-maps", "symptom", *_short_of("memory mappings", "map count", before=_COUNTED), tag="some-limit"),
    Rule(
        "open-files",
        "symptom",
        *_short_of("file descriptors", "file descriptor", "file handles", "open files", "fds", before=_COUNTED),
        *_at_the("open file limit", "descriptor limit", "max file descriptors", "ulimit -n", "rlimit_nofile"),
        "limit {of|on} open files * {reached|exceeded}",
        "limit on {the|} number of {open|} {files|pipes|sockets|descriptors} * {reached|exceeded}",
        "too many open {sockets|pipes|handles}",
        tag="some-limit",
    ),
    Rule(
        "shm",
        "symptom",
        *_short_of("shared memory", "shm", "/dev/shm", before=_NEEDS_MORE, after="|full|too small"),
        tag="some-shm",
        also=("memory",),
    ),
    Rule(
        "quota",
        "symptom",
        *_short_of("disk quota", "storage quota", "file quota", "space quota", "project quota", after="|full"),
        "{directory|folder|home|scratch|filesystem|user} is over {its|their|} quota",
        *_at_the("directory quota", "home quota", "scratch quota", "filesystem quota", "project's quota"),
        Phrase(r"exceed(?:s|ed|ing)(?: the| its| your)? \w{1,12}fs quota", anchor="fs quota"),  # jobfs, gpfs, cephfs
        tag="some-limit",
        also=("disk",),
    ),
    Rule(
        "disk",
        "symptom",
        *_short_of(
            *("disk space", "disc space", "storage space", "free space", "scratch space", "temporary space"),
            *("temp space", "disk capacity", "storage capacity", "ephemeral storage", "space on", "space left"),
            before=_NEEDS_MORE,
            after="|full",
        ),
        *_at_the("disk limit", "storage limit", "scratch limit", "disk usage limit", "max_temp_directory_size"),
        translated.SHORT_OF_DISK,
        "{disk|disc|partition|filesystem|file system|storage} {is|was|has|became} {now|completely|} {full|filled}",
        "the device is full",
        "filled {up|} the {disk|drive|partition|volume|filesystem}\ndue to excessive {disk|storage} {use|usage}",
        *_ended_for("disk"),
        "out of disk\nno {room|space} {on|left on|available on} {the|} {disk|device|drive|filesystem|file system}",
        tag="some-limit",
        also=("quota",),
    ),
    Rule("gpu-memory", "symptom", *_short_of("vram", "hbm", "gpu ram", before=_NEEDS_MORE), tag="some-limit"),
    Rule(
        "memory",
        "symptom",
        *_short_of("memory", "ram", "mem", "vmem", "heap", "swap space", before=_NEEDS_MORE, unless_after=_NOT_RAM),
        *_at_the("memory limit", "heap limit", "swap limit", "swap usage limit", "max memory", "maximum array size"),
        *_ended_for("memory"),
        translated.SHORT_OF_MEMORY,
        "{memory overflow|array is too big|Reached total allocation of|cannot map pages}",
        "{is|running|ran} low on {memory|RAM}\nbigger than spark.driver.maxResultSize",
        Phrase(rf"(?:{_MET}) (?:an? )?(?:cuda |gpu |cpu )?oom(?![\w=])", anchor="oom"),
        "OOM {event|events|on device|on GPU}\nOOM {encountered|occurred|while|when|during|detected|failure|exception}",
        "{out-of-memory|out_of_memory|outofmem} {error|exception|condition}",
        tag="some-memory",
        also=("gpu-memory",),
    ),
    Rule(
        "processes",
        "symptom",
        Around(
            "thread", lead=rf"(?:{_CANNOT} (?:create|spawn|start)|error (?:creating|spawning))(?: \w{{1,12}}){{0,3}} "
        ),
        "pthread_{create|creat} * {11|EAGAIN|failed|error}",
        "{out of|no more|insufficient resources for} {threads|thread|pids}",
        "too many {threads|processes} {running|created}\nthread_resource_error",
        "{failed|error|cannot} * too many {threads|processes}",
        *_at_the("thread limit", "process limit", "max user processes", "ulimit -u", "rlimit_nproc", "pids.max"),
        "{limit on|limit on the|max|maximum} number of {threads|processes|children} * {reached|exceeded}",
        tag="thread",
        also=("memory",),
    ),
    Rule(
        "file-size",
        "symptom",
        *_at_the("file size limit", "max file size"),
        "{max|maximum} * file size {exceeded|reached}",
        "{message|attribute|record|memoryview|bytearray} {is|was|} "
        "{too large|too big|larger than max|exceeds maximum size}",
        "too {large|big} {to save|to be saved|to store|to be stored|to serialize|for} * {format|TIFF|zip}",
        "{variable sizes violate format constraints|offset overflow|string or blob too big|bytes object is too large}",
        tag="some-limit",
        says=_CAP,
        fixes=(_SPLIT_IT,),
    ),
    # What a 32-bit length can hold. The rest of the line says whether it is a length of data.
    Rule("none", "symptom", *(Around(cap, lead=_BEYOND) for cap in _32_BITS), tag="some-cap"),
    Rule("none", "guess", "OverflowError: * {too large|greater than maximum|overflow with}", tag="overflow"),
    # Words that are also used of buffers, search spaces and web services.
    Rule(
        "none",
        "symptom",
        *_short_of("space", "room", "storage"),
        "no {space|room} {left|available|remaining|for|to|on|in}",
        tag="some-space",
    ),
    Rule("none", "symptom", *_short_of("quota", before="|over"), tag="some-quota"),
    # Two amounts, of which the second is too small. The rest of the line says of what.
    Rule(
        "none",
        "symptom",
        Phrase(rf"only (?:has |have )?{SIZE}[^\r\n.]{{0,30}}(?:available|free|left|remain)", anchor="only"),
        "{memory|space} * is {smaller|less} than {the|} {requested|required|desired|needed}",
        "{available|free} * {whereas|but} # {bytes|MB|GB|MiB|GiB|} {are|is|} {at least|required|needed|necessary}",
        "needs #{KB|MB|GB} on the * filesystem",
        *map(Shortfall, ("need", "requir", "request")),
        tag="some-amount",
    ),
    Rule(
        "shm",
        "guess",
        Around("shared memory", lead=rf"{_CANNOT} (?:create|initiali[sz]e|resize|grow|extend)(?: an?| the)? "),
        "{error|exception|failed} * {--shm-size|--ipc=host}",
        tag="segment",
        says="Shared memory could not be had, most often because /dev/shm is too small.",
        tell="df -h /dev/shm",
    ),
    Rule(
        "disk",
        "guess",
        Phrase(r"(?:error|fail)[^\r\n]{0,300}?check (?:\w{1,12} ){0,4}(?:disk|free) space", anchor="space"),
        Phrase(r"error[^\r\n]{0,100}?disk usage[^\r\n]{0,20}?(?:exceeds|above)", anchor="disk usage"),
        Phrase(r"error[^\r\n]{0,100}?disk usage (?:is )?(?:at )?(?:9\d|100)(?:\.\d{1,3})?%", anchor="disk usage"),
        Phrase(r"(?:error|fatal)[^\r\n]{0,100}?disk is (?:almost|nearly) full", anchor="disk"),
        tag="some-advice",
        also=("quota",),
    ),
    _advised("shm", "shm|/dev/shm"),
    _advised("open-files", "ulimit -n|open files? limit|file descriptor limit"),
    _advised("processes", "ulimit -u|nproc|pids"),
    _advised("disk", "disk|storage|ephemeral|volume size", "disk", "space", "storage"),
    _advised("gpu-memory", "gpu[ _]memory|vram", "gpu memory", "vram"),
    _advised(
        "memory", "(?:object store |container |executor |driver |available )?memory|ram|swap|heap", "memory", "ram"
    ),
]

CONTEXTS = [
    Context(
        "some-amount some-space",
        "line",
        "{/dev/shm|shm|shared memory}",
        cause="shm",
        tag="some-shm",
        also=("memory", "disk"),
    ),
    Context("some-memory", "line", "{in|on|of} /dev/shm", cause="shm", also=("memory",)),
    Context("some-memory some-allocation", "line", "max_temp_directory_size", cause="disk", also=("memory",)),
    Context("some-space", "line", "{object heap|code cache|address space|swap}", cause="memory"),
    Context("some-space", "line", "{buffer|pool|memory|tensor|gpu|cuda|layout|plot|queue|stack}", cause="none"),
    Context(
        "some-space",
        "line",
        "{disk|drive|volume|partition|filesystem|file system|device|file|files|folder|directory|temporary|temp|tmp}",
        "{write|writes|writing|save|saving|download|extract|install|copy|checkpoint|MB|GB|MiB|GiB}",
        _PATH,
        cause="disk",
        also=("quota",),
    ),
    Context(
        "some-quota",
        "line",
        "{API|HTTP|download|downloaded|429|403|metric|billing|requests|rate|GPUs|CPUs|token|tokens}",
        cause="none",
    ),
    Context(
        "some-quota",
        "line",
        "{write|writing|create|mkdir|cp|rsync|tar|file|filesystem|drive|volume|OSError|IOError|IOException}",
        _PATH,
        cause="quota",
    ),
    Context("some-cap", "line", "{memory|RAM|VRAM|GPU|using|splitting|saving as}", cause="none"),
    Context(
        "some-cap",
        "line",
        "{bytes|size|file|len|length|limit|model|proto|protobuf|message|object|serialize|serialized}",
        cause="file-size",
        says=_CAP,
        fixes=(_SPLIT_IT,),
    ),
    Context(
        "overflow",
        "traceback",
        "in {savemat|dump|save|write|write_batch|sendall|send_bytes}\n{.dump|.savemat|.save}(\nsmaller than 2GB",
        cause="file-size",
        says="A length overflowed while data was being written, as it does at 2 or 4 GiB in a 32-bit format.",
        fixes=(_SPLIT_IT,),
    ),
    Context("some-amount", "line", "{disk|free space|of space|drive|volume|filesystem}", cause="disk", also=("quota",)),
    Context("some-amount", "line", "{GPU|VRAM|CUDA|HBM}", cause="gpu-memory", also=("memory",)),
    Context("some-amount", "line", "{memory|RAM|VRAM}", cause="memory", tag="some-memory", also=("gpu-memory",)),
    Context("file-size", "line", "{context window|context length|tokens}", cause="none"),
    # A GPU kernel's shared memory is a few kilobytes on the chip, and has nothing to do with /dev/shm.
    Context(
        "some-shm",
        "line",
        "{kernel|block|smem|triton|cuda|ptxas|the device|this device|device limit|gpu|dynamic|hardware|cutlass}",
        "max_locks_per_transaction",
        cause="none",
    ),
    Context(
        "some-memory", "line", "{replay memory|context window|context length|conversation|memory format}", cause="none"
    ),
]
