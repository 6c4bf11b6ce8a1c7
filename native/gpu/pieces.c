#include "gpu/pieces.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/gate.h"
#include "gpu/state.h"

#define GRAIN (2 * MIB)
#define LARGEST_PIECE (128 * MIB) /* a piece is copied whole when part of it moves, which must fit in the reserve */
#define CARD_RESERVE (256 * MIB)
#define MOST_PIECES (1 << 17)
#define PAGE_TAG ((uint64_t)0xE1B0 << 48) /* in no address, and so in none of the driver's handles */

struct piece {
    uint64_t owner;   /* a block's address, or a page's token */
    uint64_t address; /* 0 until it is mapped */
    uint64_t size;
    uint64_t handle;              /* 0 for a block of plain pinned RAM */
    struct properties properties; /* that it has on the card */
    bool is_on_host;
    bool is_fixed;
};

struct gpu_state state;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct piece pieces[MOST_PIECES];
static int piece_count;
static uint64_t last_page = PAGE_TAG;
static int64_t *board;
static int own_slot;

static uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* The host's share. */

void use_board(int64_t *words, int slot)
{
    board = words;
    own_slot = slot;
}

static void count_host(int64_t change)
{
    state.host_bytes += change;
    __atomic_store_n(&board[own_slot], state.host_bytes, __ATOMIC_SEQ_CST);
}

static bool is_within_share(uint64_t more_bytes)
{
    int64_t left = board[0];
    for (int slot = 1; slot < BOARD_WORDS; slot++) {
        left -= __atomic_load_n(&board[slot], __ATOMIC_SEQ_CST);
    }
    bool is_within = left >= 0 && (uint64_t)left >= more_bytes;
    state.refusal = is_within ? REFUSED_BY_DRIVER : REFUSED_OVER_SHARE; /* should the request fail */
    return is_within;
}

/* Counts first and checks then, so that two ranks cannot both take the last of the share. */
static bool claim_host(uint64_t size)
{
    count_host((int64_t)size);
    if (!is_within_share(0)) {
        count_host(-(int64_t)size);
        return false;
    }
    if (state.host_bytes > state.peak_host_bytes) {
        state.peak_host_bytes = state.host_bytes;
    }
    return true;
}

/* Single pieces. */

static int device_of(const struct piece *piece)
{
    return piece->properties.location.id;
}

static uint64_t spare_card_bytes(int device)
{
    uint64_t free_bytes = free_card_bytes(device);
    return free_bytes > CARD_RESERVE ? (free_bytes - CARD_RESERVE) / GRAIN * GRAIN : 0;
}

static int create_on_host(struct piece *piece)
{
    int node = 0;
    driver.cuDeviceGetAttribute(&node, ATTRIBUTE_HOST_NUMA_ID, device_of(piece));
    struct properties properties = piece->properties;
    properties.location = (struct location){LOCATION_HOST_NUMA, node < 0 ? 0 : node};
    properties.is_rdma_capable = 0;
    int result = driver.cuMemCreate(&piece->handle, piece->size, &properties, 0);
    state.cannot_move = result != CUDA_OK && result != CUDA_OUT_OF_MEMORY;
    return result;
}

static bool create(struct piece *piece)
{
    if (!piece->is_on_host) {
        return driver.cuMemCreate(&piece->handle, piece->size, &piece->properties, 0) == CUDA_OK;
    }
    if (!claim_host(piece->size)) {
        return false;
    }
    if (create_on_host(piece) != CUDA_OK) {
        count_host(-(int64_t)piece->size);
        return false;
    }
    return true;
}

static void release(const struct piece *piece)
{
    if (piece->handle) {
        driver.cuMemRelease(piece->handle);
    } else {
        driver.cuMemFreeHost(piece->address);
    }
    if (piece->is_on_host) {
        count_host(-(int64_t)piece->size);
    }
}

/* Unmaps and releases a piece of the table, whose last piece takes its place. */
static void discard(struct piece *piece)
{
    if (piece->address && piece->handle) {
        driver.cuMemUnmap(piece->address, piece->size);
    }
    release(piece);
    *piece = pieces[--piece_count];
}

/* Returns the size of what the owner had. */
static uint64_t discard_all(uint64_t owner)
{
    uint64_t size = 0;
    for (int i = piece_count - 1; i >= 0; i--) {
        if (pieces[i].owner == owner) {
            size += pieces[i].size;
            discard(&pieces[i]);
        }
    }
    return size;
}

static struct piece *find(uint64_t owner)
{
    for (int i = piece_count - 1; i >= 0; i--) {
        if (pieces[i].owner == owner) {
            return &pieces[i];
        }
    }
    return NULL;
}

static struct piece *add(struct piece piece)
{
    if (piece_count == MOST_PIECES || !create(&piece)) {
        return NULL;
    }
    pieces[piece_count] = piece;
    return &pieces[piece_count++];
}

static int map(struct piece *piece, uint64_t address)
{
    int result = driver.cuMemMap(address, piece->size, 0, piece->handle, 0);
    if (result == CUDA_OK) {
        piece->address = address;
    }
    return result;
}

/* Blocks. */

static bool fill_block(uint64_t address, uint64_t size, uint64_t card_bytes, int device, enum source source)
{
    struct piece wanted = {.owner = address,
                           .properties = {.type = ALLOCATION_PINNED, .location = {LOCATION_DEVICE, device}}};
    for (uint64_t done = 0; done < size;) {
        wanted.is_on_host = done >= card_bytes;
        wanted.size = least(LARGEST_PIECE, (wanted.is_on_host ? size : card_bytes) - done);
        struct piece *piece = add(wanted);
        if (!piece && !wanted.is_on_host && source == SPARE_CARD_THEN_HOST) { /* a neighbour was quicker */
            card_bytes = done;
            continue;
        }
        if (!piece || map(piece, address + done) != CUDA_OK) {
            return false;
        }
        done += piece->size;
    }
    return grant_access(address, size, device);
}

static uint64_t make_mapped_block(uint64_t size, int device, enum source source)
{
    uint64_t card_bytes = least(size, spare_card_bytes(device));
    bool has_room = card_bytes == size || (source == SPARE_CARD_THEN_HOST && is_within_share(size - card_bytes));
    uint64_t address;
    if (!has_room || driver.cuMemAddressReserve(&address, size, 0, 0, 0) != CUDA_OK) {
        return 0;
    }
    if (!fill_block(address, size, card_bytes, device, source)) {
        discard_all(address);
        driver.cuMemAddressFree(address, size);
        return 0;
    }
    return address;
}

/* For drivers before CUDA 12.2, and containers that forbid NUMA calls. */
static uint64_t make_pinned_block(uint64_t size)
{
    uint64_t address;
    if (piece_count == MOST_PIECES || !is_within_share(size) || !claim_host(size)) {
        return 0;
    }
    if (driver.cuMemHostAlloc(&address, size, HOST_PORTABLE_AND_MAPPED) != CUDA_OK) {
        count_host(-(int64_t)size);
        return 0;
    }
    pieces[piece_count++] = (struct piece){address, address, size, .is_on_host = true, .is_fixed = true};
    return address;
}

uint64_t make_block(uint64_t size, int device, enum source source)
{
    if (size > INT64_MAX || !enter_device(device)) {
        return 0;
    }
    size = (size + GRAIN - 1) / GRAIN * GRAIN;
    pthread_mutex_lock(&lock);
    uint64_t address = make_mapped_block(size, device, source);
    if (!address && source == SPARE_CARD_THEN_HOST && state.cannot_move) {
        address = make_pinned_block(size);
    }
    pthread_mutex_unlock(&lock);
    leave_device(device);
    return address;
}

bool free_block(uint64_t address)
{
    pthread_mutex_lock(&lock);
    const struct piece *piece = find(address);
    if (piece) {
        bool is_reserved = piece->handle != 0;
        synchronize_devices(); /* as cudaFree does, on which torch relies */
        uint64_t size = discard_all(address);
        if (is_reserved) {
            driver.cuMemAddressFree(address, size);
        }
    }
    pthread_mutex_unlock(&lock);
    return piece != NULL;
}

/* Pages. */

/* Frees the card's reserve again from pages that a request has taken and not yet mapped, and that so hold nothing. */
static void restore_reserve(int device)
{
    for (int i = piece_count - 1; i >= 0 && !pieces[i].address && free_card_bytes(device) < CARD_RESERVE; i--) {
        struct piece on_host = pieces[i];
        on_host.is_on_host = true;
        if (!pieces[i].is_on_host && device_of(&on_host) == device && create(&on_host)) {
            release(&pieces[i]);
            pieces[i] = on_host;
        }
    }
}

uint64_t make_page(uint64_t size, const struct properties *properties, enum source source)
{
    pthread_mutex_lock(&lock);
    struct piece wanted = {.owner = ++last_page, .size = size, .properties = *properties};
    bool fits = source == WHOLE_CARD || spare_card_bytes(device_of(&wanted)) >= size;
    bool is_made = fits && add(wanted);
    if (!is_made && source == SPARE_CARD_THEN_HOST) {
        restore_reserve(device_of(&wanted));
        wanted.is_on_host = true;
        is_made = add(wanted);
    }
    pthread_mutex_unlock(&lock);
    return is_made ? wanted.owner : 0;
}

bool is_page(uint64_t handle)
{
    return handle >> 48 == PAGE_TAG >> 48;
}

int map_page(uint64_t page, uint64_t address)
{
    pthread_mutex_lock(&lock);
    struct piece *piece = find(page);
    int result = piece && !piece->address ? map(piece, address) : CUDA_INVALID_VALUE;
    pthread_mutex_unlock(&lock);
    return result;
}

bool unmap_pages(uint64_t address, uint64_t size)
{
    pthread_mutex_lock(&lock);
    uint64_t own_bytes = 0;
    for (int i = 0; i < piece_count; i++) {
        own_bytes += pieces[i].address - address < size ? pieces[i].size : 0;
    }
    bool has_others = own_bytes && own_bytes < size;
    if (has_others) {
        driver.cuMemUnmap(address, size);
    }
    for (int i = piece_count - 1; own_bytes && i >= 0; i--) {
        if (pieces[i].address - address < size) {
            pieces[i].address = has_others ? 0 : pieces[i].address;
            discard(&pieces[i]);
        }
    }
    pthread_mutex_unlock(&lock);
    return own_bytes != 0;
}

void release_page(uint64_t page)
{
    pthread_mutex_lock(&lock);
    discard_all(page);
    pthread_mutex_unlock(&lock);
}

uint64_t share_page(uint64_t page)
{
    pthread_mutex_lock(&lock);
    uint64_t handle = 0;
    int count = 0;
    for (int i = 0; i < piece_count; i++) {
        if (pieces[i].owner == page) {
            pieces[i].is_fixed = true;
            handle = pieces[i].handle;
            count++;
        }
    }
    pthread_mutex_unlock(&lock);
    return count == 1 ? handle : 0;
}

/* Moving. */

struct move {
    struct piece parts[LARGEST_PIECE / GRAIN];
    int count;
};

/* Cuts a piece into the parts that belong on either side. False if it can stay as it is. */
static bool plan_move(const struct piece *piece, const struct range *cold, uint64_t cold_count, struct move *move)
{
    if (!piece->address || piece->is_fixed || piece->size > LARGEST_PIECE) {
        return false;
    }
    const struct range *next = cold;
    uint64_t end = piece->address + piece->size;
    move->count = 0;
    for (uint64_t at = piece->address; at < end;) {
        while (next < cold + cold_count && next->end <= at) {
            next++;
        }
        struct range range = next < cold + cold_count ? *next : (struct range){end, end};
        struct piece *part = &move->parts[move->count++];
        *part = *piece;
        part->address = at;
        part->is_on_host = range.start <= at;
        part->size = least(end, part->is_on_host ? range.end : range.start) - at;
        at += part->size;
    }
    return move->count > 1 || move->parts[0].is_on_host != piece->is_on_host;
}

static void unmap_parts(const struct piece *parts, int count, uint64_t at)
{
    for (int i = 0; i < count; at += parts[i++].size) {
        driver.cuMemUnmap(at, parts[i].size);
    }
}

/* Maps all the parts, one after the other, or none. */
static bool map_parts(const struct piece *parts, int count, uint64_t at)
{
    uint64_t size = 0;
    int mapped = 0;
    while (mapped < count && driver.cuMemMap(at + size, parts[mapped].size, 0, parts[mapped].handle, 0) == CUDA_OK) {
        size += parts[mapped++].size;
    }
    if (mapped == count && grant_access(at, size, device_of(parts))) {
        return true;
    }
    unmap_parts(parts, mapped, at);
    return false;
}

static bool copy_to_parts(const struct piece *piece, const struct move *move)
{
    uint64_t scratch;
    if (driver.cuMemAddressReserve(&scratch, piece->size, 0, 0, 0) != CUDA_OK) {
        return false;
    }
    bool is_copied = false;
    if (map_parts(move->parts, move->count, scratch)) {
        is_copied = driver.cuMemcpy(scratch, piece->address, piece->size) == CUDA_OK;
        is_copied &= driver.cuCtxSynchronize() == CUDA_OK;
        unmap_parts(move->parts, move->count, scratch);
    }
    driver.cuMemAddressFree(scratch, piece->size);
    return is_copied;
}

static bool swap_in_parts(const struct piece *piece, const struct move *move)
{
    if (driver.cuMemUnmap(piece->address, piece->size) != CUDA_OK) {
        return false;
    }
    if (map_parts(move->parts, move->count, piece->address)) {
        return true;
    }
    if (!map_parts(piece, 1, piece->address)) {
        fputs("elbowroom: the GPU's driver refused to map the job's memory back, so the job cannot go on\n", stderr);
        abort();
    }
    return false;
}

static bool create_parts(struct move *move)
{
    for (int made = 0; made < move->count; made++) {
        if (!create(&move->parts[made])) {
            while (made) {
                release(&move->parts[--made]);
            }
            return false;
        }
    }
    return true;
}

/* Closes the gate at the first need. The host RAM is claimed before, which is slow, while the card is still busy. */
static bool come_to_rest(bool *is_at_rest)
{
    if (!*is_at_rest && synchronize_devices() && close_gate()) {
        *is_at_rest = synchronize_devices();
    }
    return *is_at_rest;
}

/* False if no further move should be tried. */
static bool carry_out(struct piece *piece, struct move *move, bool *is_at_rest)
{
    bool has_room = !piece->is_on_host || spare_card_bytes(device_of(piece)) >= piece->size;
    if (!has_room || piece_count + move->count > MOST_PIECES || !create_parts(move)) {
        return true;
    }
    bool is_moved = come_to_rest(is_at_rest) && copy_to_parts(piece, move) && swap_in_parts(piece, move);
    if (!is_moved) {
        for (int i = 0; i < move->count; i++) {
            release(&move->parts[i]);
        }
        return false;
    }
    release(piece);
    *piece = move->parts[0];
    for (int i = 1; i < move->count; i++) {
        pieces[piece_count++] = move->parts[i];
    }
    return true;
}

static bool is_within(uint64_t address, const struct range *ranges, uint64_t count)
{
    for (uint64_t i = 0; i < count && ranges[i].start <= address; i++) {
        if (address < ranges[i].end) {
            return true;
        }
    }
    return false;
}

uint64_t arrange_pieces(const struct range *cold, uint64_t count)
{
    static struct move move;
    bool is_at_rest = false;
    bool goes_on = true;
    pthread_mutex_lock(&lock);
    for (int from_host = 0; from_host < 2; from_host++) { /* what leaves the card makes room for what returns */
        for (int i = 0; goes_on && i < piece_count; i++) {
            int device = device_of(&pieces[i]);
            if (pieces[i].is_on_host == from_host && plan_move(&pieces[i], cold, count, &move) &&
                enter_device(device)) {
                goes_on = carry_out(&pieces[i], &move, &is_at_rest);
                leave_device(device);
            }
        }
    }
    open_gate();
    uint64_t cold_bytes = 0;
    for (int i = 0; i < piece_count; i++) {
        cold_bytes += pieces[i].is_on_host && is_within(pieces[i].address, cold, count) ? pieces[i].size : 0;
    }
    pthread_mutex_unlock(&lock);
    return cold_bytes;
}
