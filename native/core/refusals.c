#include "core/refusals.h"

#define SLOTS 8
#define REFUSAL_MS 1000
#define LARGE_BYTES 1000000 /* as in supervisor/holds/outputs.py */

/* Threads may mix up a slot, which then matches no call. */
static struct refusal {
    size_t path_bytes;
    uint32_t digest;
    int64_t until_ms;
} refusals[SLOTS];

/* A file that has grown large may have become output, and neither a probe nor an early hold stands for a write. */
static uint32_t digest_of(const struct request *request, size_t path_bytes)
{
    bool is_large = request->need_bytes >= LARGE_BYTES - request->size_bytes;
    uint32_t kind = hash_text(request->call, strlen(request->call)) + (request->flags & REQUEST_EARLY) + is_large;
    return hash_text(request->path, path_bytes) + kind;
}

void note_refusal(const struct request *request, size_t cache_path_bytes)
{
    static unsigned count;
    struct refusal *refusal = &refusals[ADD(count, 1) % SLOTS];
    size_t whole_bytes = strlen(request->path) + 1;
    bool is_for_cache = cache_path_bytes && cache_path_bytes < whole_bytes;
    size_t path_bytes = is_for_cache ? cache_path_bytes : whole_bytes;
    STORE(refusal->path_bytes, path_bytes);
    STORE(refusal->digest, digest_of(request, path_bytes));
    STORE(refusal->until_ms, now_ms() + REFUSAL_MS);
}

bool was_just_refused(const struct request *request)
{
    int64_t now = now_ms();
    size_t whole_bytes = strlen(request->path) + 1;
    for (struct refusal *refusal = refusals; refusal < refusals + SLOTS; refusal++) {
        size_t path_bytes = LOAD(refusal->path_bytes);
        bool may_match = now < LOAD(refusal->until_ms) && path_bytes <= whole_bytes;
        if (may_match && LOAD(refusal->digest) == digest_of(request, path_bytes)) {
            return true;
        }
    }
    return false;
}
