/* The memory that torch has been given since a shortage. It is made of pieces, each on the card or in host RAM, and
 * a piece can change sides under the same address.
 *
 * The native allocator gets a block: a range of addresses of ours, filled with pieces. An expandable segment has its
 * own range, and gets a page: a token that it takes for the driver's handle, and that stays good when pieces move.
 * Any thread may call these. */
#ifndef ELBOWROOM_GPU_PIECES_H
#define ELBOWROOM_GPU_PIECES_H

#include "gpu/driver.h"

/* The card is used first. SPARE leaves some of it to cuBLAS, NCCL and kernels not yet loaded, which cannot be
 * rescued. */
enum source {
    WHOLE_CARD,
    SPARE_CARD,
    SPARE_CARD_THEN_HOST
};

struct range {
    uint64_t start;
    uint64_t end;
};

void use_board(int64_t *words, int slot);

/* 0 when there is no room. */
uint64_t make_block(uint64_t size, int device, enum source source);
/* False for an address that is no block of ours. */
bool free_block(uint64_t address);

uint64_t make_page(uint64_t size, const struct properties *properties, enum source source);
bool is_page(uint64_t handle);
int map_page(uint64_t page, uint64_t address);
/* False for a range without pieces. */
bool unmap_pages(uint64_t address, uint64_t size);
void release_page(uint64_t page);
/* The driver's handle, for another process. The page then stays where it is. 0 if it is in several pieces. */
uint64_t share_page(uint64_t page);

/* Moves what lies in the sorted, disjoint `cold` ranges to the host, and all else to the card, as far as each has
 * room. The ranges are multiples of 2 MiB. Returns how much of them is on the host. */
uint64_t arrange_pieces(const struct range *cold, uint64_t count);

#endif
