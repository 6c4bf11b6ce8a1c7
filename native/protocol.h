/* What the library and the supervisor share. The Python side is elbowroom/protocol/. */
#ifndef ELBOWROOM_PROTOCOL_H
#define ELBOWROOM_PROTOCOL_H

#include <limits.h>
#include <stdint.h>

#define PROTOCOL_VERSION 8

#define NAME_SLOTS (1 << 18)
#define CELL_BYTES 128
#define RING_CELLS (1 << 14)
#define FLUSH_LOCKS 64
#define QUOTA_SLOTS 16
#define SEGMENT_SLOTS 512
#define LINK_TEXT_BYTES 80
#define EXPECTED_SLOTS 16
#define SPARED_SLOTS 8
#define RAISED_SLOTS 32
#define PRUNED_SLOTS 1024
#define MEMBER_SLOTS 4096
#define MEMBER_PID_BITS 22
#define PORT_ALIGNMENT 64
#define PORT_THREADS 2048
#define REMAP_SLOTS 32
#define PORT_MAGIC 0x3174726f706d7265
#define FILTER_PASS 0x5e1b09a55c0de517
#define FINISHING 0x4f1b15e1b0a11ed0
#define ORDER_RANGES 4096
#define GAUGE_FIELDS 8
#define GAUGE_SLOTS 256
#define SEIZED_SLOTS 4096
#define ALL_MEMBERS (-1)

/* A name in the real /dev/shm that the job has made. Most live for microseconds, so they are kept here, at the hash of
 * the name, and become events only when their slot is taken. */
struct segment {
    int64_t pid; /* 0: free; negative: being filled in */
    uint64_t inode;
    char name[112];
};

/* How large a file of the next save will be at least; see write/early_hold.h. */
struct expected_file {
    int64_t digest; /* of its path, without the digits */
    int64_t bytes;
};

/* A soft limit on open files that the library has raised past what select() can watch; see core/rlimits.h. */
struct raised_limit {
    int64_t raised; /* 0: free */
    int64_t original;
};

/* The processes whose memory can be moved to disk; see paging/port.h. */
struct paging {
    int64_t mover_pid;              /* 0: there is none */
    int64_t room_bytes;             /* what the tightest limit left at the mover's last look */
    int64_t overshoot_ms;           /* when the job last asked for huge pages for more than that */
    uint64_t members[MEMBER_SLOTS]; /* 0, or a port's address over PORT_ALIGNMENT, and below it the process's id */
};

/* The quota on a network mount, which statfs does not show. The library takes a slot and counts down what it writes;
 * the supervisor puts in each reading. Until the first, nothing is left. */
struct quota {
    uint64_t device; /* 0: free */
    int64_t left_bytes;
};

/* How long calls wait for room; see core/hold.h. */
struct hold_state {
    int64_t wait_ms;          /* negative: forever */
    int64_t holds_all;        /* the user has chosen `wait_ms`, so it applies to every call */
    int64_t started_ms;       /* of the run */
    int64_t latest_end_ms;    /* no hold goes on past this; 0: no such time */
    int64_t given_up;         /* calls no longer wait for people; set by either side, cleared by the supervisor */
    int64_t rearmed_ms;       /* a process that got INT or TERM before this time waits again */
    int64_t answered_ms;      /* when a held call last got its first answer; set by the library */
    int64_t held_calls;       /* about how many wait; the more there are, the less often each tries by itself */
    int64_t working_until_ms; /* a remedy is making progress, so holds outlast their deadline */
};

/* Keeps the job's calls back while a remedy changes names, or needs the room that it freed; see core/link.h. */
struct pause_state {
    int64_t paused_until_ms;
    int64_t writes_under_way; /* their count in the low half; the supervisor writes it off by changing the high half */
};

/* What makes a call wait before it has failed; see write/early_hold.h. */
struct early_hold_state {
    uint64_t spared_devices[SPARED_SLOTS]; /* where an unseen program has files open; the first 0 ends the list */
    struct expected_file expected_files[EXPECTED_SLOTS];
};

/* What the writers to network mounts share; see write/remote.h. */
struct remote_state {
    struct quota quotas[QUOTA_SLOTS];
    int32_t flush_locks[FLUSH_LOCKS];
};

/* The room in /dev/shm, and for what is lifted out of it; see shm/lift.h. */
struct shm_state {
    int64_t device;           /* 0 when /dev/shm is no filesystem of its own */
    int64_t budget;           /* bytes of new segments that RAM has room for; past it, ask for a place */
    int64_t commit_bytes;     /* with no more than this free in /dev/shm, a segment takes its pages at once */
    int64_t lift_limit_bytes; /* writes do not grow a lifted file past this: RAM would run out */
    int64_t keep_free_bytes;  /* nor does a lifted file leave less than this on its disk */
    int64_t left_bytes;       /* what /dev/shm will have free once the segments now taking their pages have them */
    int64_t left_until_ms;
    int64_t promised_bytes;            /* all that segments were ever sized to without taking their pages */
    int64_t settled_bytes;             /* how much of that the supervisor has found touched or gone */
    char link_prefix[LINK_TEXT_BYTES]; /* how this supervisor's links begin; empty until there is one */
};

/* The latest paths that --keep has deleted; see core/pruned.h. */
struct pruned_state {
    int64_t count;
    uint64_t keys[PRUNED_SLOTS]; /* a path's length, and its hash in the low half */
};

/* The ring of events, and the filter of file names in front of it; see core/events.h. */
struct event_state {
    int64_t head;        /* cells taken by the job */
    int64_t tail;        /* cells read by the supervisor */
    int64_t lost_events; /* events other than EVENT_WRITE that did not fit in the ring */
    int64_t lost_writes;
    int64_t name_changes;      /* the job's renames and new symlinks so far */
    uint8_t names[NAME_SLOTS]; /* 1 at the hash of every base name that the run has written */
    /* The spare cells let an event that starts in the last cell stay in one piece. */
    char ring[RING_CELLS * CELL_BYTES + 3 * PATH_MAX];
};

/* The memory that every process of the job maps. Times are CLOCK_MONOTONIC milliseconds. What each program reads at
 * its start, up to `paging.mover_pid`, comes first, so that it costs one page fault. */
struct shared_state {
    int64_t version;
    char socket_name[64];
    int64_t closed;   /* the supervisor has ended in good order */
    int64_t observe;  /* report, and change nothing */
    int64_t remedies; /* a flag allows a remedy, so ask even after giving up */
    int64_t can_move; /* a file that meets a per-file cap can go elsewhere */
    int64_t silent;   /* the supervisor did not answer; set by the library, cleared by the supervisor */
    struct hold_state holds;
    struct pause_state pause;
    struct early_hold_state early_holds;
    struct remote_state remote;
    struct shm_state shm;
    struct raised_limit raised_limits[RAISED_SLOTS];
    struct paging paging;
    struct segment segment_slots[SEGMENT_SLOTS];
    struct pruned_state pruned;
    struct event_state events;
};

enum event_kind {
    EVENT_WRITE = 1,
    EVENT_READ,
    EVENT_MISSING,
    EVENT_MKDIR,
    EVENT_UNLINK,
    EVENT_RENAME,
    EVENT_READLINK,
    EVENT_LINK,
    EVENT_SYMLINK,
    EVENT_SEGMENT,
    EVENT_EXIT,
    EVENT_LIMIT,
    EVENT_UNSEEN,
};

enum event_flag {
    EVENT_NEW_NAME = 1,
    EVENT_TWIN = 2,
    EVENT_EXCHANGE = 4,
    EVENT_FOLDER = 8,
    EVENT_NO_LINK = 16,
    EVENT_OVER_NO_LINK = 32,
    EVENT_EMPTY = 64,
    EVENT_MAPPABLE = 128,
};

/* Followed by the two paths, without terminators. */
struct event {
    int64_t stamp; /* its position in the ring plus one, stored last */
    uint8_t kind;
    uint8_t flags;
    uint16_t path_bytes;
    uint16_t other_bytes;
    uint16_t unused;
    int64_t pid;
    uint64_t device;
    uint64_t inode;
    int64_t born_ns;
};

enum request_type {
    REQUEST_HOLD = 1, /* opens a connection that lasts as long as the hold */
    REQUEST_FAILED,
    REQUEST_RESUMED,
    REQUEST_DONE, /* replies to ANSWER_FREEZE and ANSWER_SWITCH */
    REQUEST_REFUSED,
    REQUEST_LIFT,
    REQUEST_RELEASE,
    REQUEST_RECOUNT, /* bring shm.settled_bytes up to date */
    REQUEST_ATTACH,  /* from a sandbox: asks for the page, and for this process's id as the supervisor knows it */
};

enum request_flag {
    REQUEST_LATE = 1,         /* the error may belong to an earlier write */
    REQUEST_MAPPED = 2,       /* the file is mapped into memory */
    REQUEST_UNCHECKED = 4,    /* LIFT: other processes may have the segment open. ATTACH: we cannot tell who listens */
    REQUEST_OPTIONAL = 8,     /* LIFT: /dev/shm has room, but RAM may not */
    REQUEST_SPARSE = 16,      /* LIFT: the size is only a length, and takes no memory yet */
    REQUEST_INTERRUPTED = 32, /* FAILED: this process got INT or TERM */
    REQUEST_KEEPS_GIL = 64,   /* HOLD: notices have to come by ANSWER_SHOW */
    REQUEST_SEGMENT = 128,    /* LIFT: known to be made by shm_open or sem_open */
    REQUEST_APPENDS = 256,    /* HOLD: the file is open for appending */
    REQUEST_EARLY = 512,      /* HOLD: the call has not failed yet */
    REQUEST_NO_LINKS = 1024,  /* links into the supervisor's /proc lead nowhere from here */
    REQUEST_OTHER_PATHS = 2048, /* `path` may mean another file to the supervisor */
};

struct request {
    int32_t type;
    int32_t flags;
    int32_t error;
    int32_t fd;
    int64_t need_bytes;
    int64_t size_bytes;
    int64_t size_limit; /* the process's `ulimit -f` when that is what stopped it, else -1 */
    int64_t held_ms;
    uint64_t device;
    uint64_t inode;
    char call[24];
    char path[PATH_MAX];
};

/* The first byte of an answer. For a call that may wait only briefly, WAIT and TRYING are followed by two numbers in
 * digits: until when, and how many bytes of its path name a cache. */
enum answer {
    ANSWER_RETRY = 'R',
    ANSWER_FAIL = 'F',
    ANSWER_WAIT = 'W',   /* no remedy has anything to offer */
    ANSWER_TRYING = 'K', /* the remedies are about to look for room for this call */
    ANSWER_FREEZE = 'Z', /* stop this process's other writes to the file */
    ANSWER_THAW = 'T',
    ANSWER_SWITCH = 'S',     /* "target\0link\0": rename the link over the file, and go on in the target */
    ANSWER_NOTED = 'N',      /* a failure has been recorded */
    ANSWER_SHOW = 'V',       /* followed by frames for a notebook; see core/relay.h */
    ANSWER_PLACE = 'P',      /* followed by the path of the segment's new backing */
    ANSWER_WELCOME = 'A',    /* followed by the asker's id, and with the page's descriptor if it has one */
    ANSWER_HOLDS_ONLY = 'H', /* the same, for a process whose paths are not the supervisor's */
};

/* In each process of the job. The mover reads and writes it through /proc. */
struct port {
    uint64_t magic;
    int64_t mover_pid; /* whose process this is */
    int64_t is_busy;
    int64_t generation; /* changes whenever moved memory appears at an address */
    int64_t holes_left; /* how many more may be cut into moved memory, each of which costs two mappings */
    uint64_t detour;    /* the addresses of the stubs, and of the functions for a detour; see paging/stubs.c */
    uint64_t park;
    uint64_t parked;
    uint64_t stubs_end;
    uint64_t serve;
    uint64_t redo;
    uint64_t finish;
    uint64_t frames; /* from here to `scratch_end` is the mover's to use */
    uint64_t stack_top;
    uint64_t scratch_end;
    int32_t remapping[REMAP_SLOTS]; /* the threads that are in the middle of an mremap */
    char socket_name[32];           /* where the mover waits with its orders */
};

/* A system call of the job. Each frame begins with one. */
struct call {
    int64_t number;
    int64_t arguments[6];
    int64_t result;
};

enum order_kind {
    ORDER_FILTER = 1, /* the reply brings the new filter's listener */
    ORDER_PLACE,      /* map the file that comes with it at `start`; the ranges keep what they hold now */
    ORDER_FORK,       /* keep a child without the ranges until the next order */
    ORDER_ADVISE,     /* madvise the ranges */
};

struct order {
    int64_t kind;
    uint64_t start;
    uint64_t bytes;
    int64_t offset;
    int64_t is_writable;
    int64_t advice; /* for the ranges, or for the new mapping */
    int64_t marks;  /* a bit for each further advice that the new mapping needs */
    int64_t count;
    uint64_t ranges[2 * ORDER_RANGES]; /* a start and a length each */
};

/* The start of a line in a gauge's file, and how many bytes each unit of its number is worth. */
struct gauge_field {
    char name[40];
    int64_t weight;
};

/* One limit on the job's memory. The use is `base_bytes` plus the fields of the file `fd`, or plus the resident size of
 * the process `pid` or of ALL_MEMBERS. The last four are the watcher's own. */
struct gauge {
    int64_t fd;
    int64_t pid;
    int64_t base_bytes;
    int64_t member_bytes; /* what each process takes that the file does not show */
    struct gauge_field fields[GAUGE_FIELDS];
    int64_t limit_bytes;
    int64_t line_bytes;        /* the job is stopped at this use, */
    int64_t ahead_bytes;       /* or by up to this much sooner while it rises fast */
    int64_t raised_line_bytes; /* takes the line's place after a move that could not get under it; else 0 */
    int64_t used_bytes;
    int64_t highest_bytes;
    int64_t pace_bytes; /* a second */
};

struct seized {
    int64_t tid;
    char call[184]; /* on aarch64, its /proc/TID/syscall just before */
};

/* What the mover shares with brake/brake.c. */
struct watch {
    int64_t wake_fd;
    int64_t fastest_bytes; /* what the job could fill in a second */
    int64_t gauge_count;
    int64_t seized_count;
    struct gauge gauges[GAUGE_SLOTS];
    struct seized seized[SEIZED_SLOTS];
};

/* A change to any of these needs a new PROTOCOL_VERSION, and the same change in Python. */
_Static_assert(sizeof(struct segment) == 128, "struct segment has changed");
_Static_assert(sizeof(struct event) == 48, "struct event has changed");
_Static_assert(sizeof(struct request) == 4184, "struct request has changed");

#endif
