#include "shm/places.h"

#include "shm/lifted_links.h"

const char *ask_for_place(struct place *place)
{
    struct shared_state *page = acting_page();
    place->channel = page && !LOAD(page->silent) ? channel_open() : -1;
    bool granted = place->channel >= 0 && channel_send(place->channel, &place->request, REQUEST_LIFT) &&
                   channel_await(page, place->channel, place->answer, sizeof place->answer) > 1 &&
                   place->answer[0] == ANSWER_PLACE;
    return granted ? place->answer + 1 : NULL;
}

void leave_place(struct place *place, bool is_used)
{
    if (place->channel >= 0) {
        channel_send(place->channel, &place->request, is_used ? REQUEST_DONE : REQUEST_REFUSED);
        sys_close(place->channel);
    }
}

bool replace_name(const char *path, const char *backing, const struct file_stat *file)
{
    const char *temporary = backing + strlen(backing) + 1; /* see struct place */
    struct file_stat named;
    if (!stat_of_name(AT_FDCWD, path, &named) || !is_same_file(&named, file) || !make_link(backing, temporary)) {
        return false;
    }
    bool replaced = sys_rename(temporary, path);
    if (!replaced) {
        sys_unlink(temporary);
    }
    return replaced;
}
