#include "shm/promises.h"

int64_t promised_bytes(struct shared_state *page)
{
    return LOAD(page->shm.promised_bytes) - LOAD(page->shm.settled_bytes);
}

static bool fits_beside_promises(struct shared_state *page, int64_t free_bytes, int64_t bytes, bool is_promise)
{
    for (;;) {
        int64_t promised = LOAD(page->shm.promised_bytes);
        if (promised - LOAD(page->shm.settled_bytes) > free_bytes - bytes) {
            return false;
        }
        if (!is_promise || SWAP_IF(page->shm.promised_bytes, promised, promised + bytes)) {
            return true;
        }
    }
}

static SLOW_PATH void ask_for_recount(struct shared_state *page)
{
    struct request *request = LOAD(page->silent) ? NULL : take_scratch(sizeof *request);
    if (!request) {
        return;
    }
    int channel = channel_open();
    if (channel >= 0) {
        char answer[2];
        if (channel_send(channel, request, REQUEST_RECOUNT)) {
            channel_await(page, channel, answer, sizeof answer);
        }
        sys_close(channel);
    }
    free_scratch(request, sizeof *request);
}

/* Whether `bytes` more fit without breaking a promise. With `is_promise`, they are then promised too. */
bool find_room(struct shared_state *page, int64_t free_bytes, int64_t bytes, bool is_promise)
{
    bool is_unlimited = free_bytes == INT64_MAX;
    if (bytes <= 0 || is_unlimited || fits_beside_promises(page, free_bytes, bytes, is_promise)) {
        return true;
    }
    ask_for_recount(page);
    return fits_beside_promises(page, free_bytes, bytes, is_promise);
}
