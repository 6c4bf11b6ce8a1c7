#include "core/descriptors.h"

#include "core/link.h"

#define FUSE_MAGIC 0x65735546
#define HUGETLBFS_MAGIC 0x958458f6
#define KNOWN_DEVICES 64

/* Filesystems that report a write's error from that very write. Any other is taken to report late, which is the safe
 * side for the many network filesystems that nobody has listed. A test holds the names against
 * limits/filesystems.py. */
static const uint32_t local_types[] = {
    0xef53,      /* ext2, ext3, ext4 */
    0x58465342,  /* xfs */
    0x9123683e,  /* btrfs */
    0x2fc12fc1,  /* zfs */
    0xf2f52010,  /* f2fs */
    0x794c7630,  /* overlay */
    0x61756673,  /* aufs */
    0xca451a4e,  /* bcachefs */
    0x4d44,      /* vfat, msdos */
    0x2011bab0,  /* exfat */
    0x7366746e,  /* ntfs3 */
    0x52654973,  /* reiserfs */
    0x3153464a,  /* jfs */
    0xf15f,      /* ecryptfs */
    0x73717368,  /* squashfs */
    0xe0f5e1e2,  /* erofs */
    0x9660,      /* iso9660 */
    TMPFS_MAGIC, /* tmpfs, devtmpfs, rootfs */
};

uint8_t descriptor_kinds[KNOWN_DESCRIPTORS];

/* A device number with its kind in the low byte. statfs asks the server on a network mount, so not on every open. */
static uint64_t device_kinds[KNOWN_DEVICES];

enum file_kind kind_of_filesystem(int fd, uint64_t device)
{
    struct shared_state *page = guard_page();
    struct statfs status;
    if (is_shm_device(page, device)) {
        return KIND_SHM;
    }
    if (fstatfs(fd, &status) != 0) {
        return KIND_NETWORK;
    }
    uint32_t type = (uint32_t)status.f_type;
    if (type == FUSE_MAGIC) {
        return KIND_FUSE;
    }
    if (type == HUGETLBFS_MAGIC || status.f_blocks == 0) {
        return KIND_OTHER; /* in /sys, ENOSPC means something else */
    }
    for (size_t i = 0; i < sizeof local_types / sizeof *local_types; i++) {
        if (type == local_types[i]) {
            return KIND_LOCAL;
        }
    }
    return KIND_NETWORK;
}

enum file_kind look_up_kind(int fd, struct file_stat *file_stat)
{
    if (!stat_of_fd(fd, file_stat)) {
        return KIND_OTHER;
    }
    enum file_kind kind = KIND_OTHER;
    if (S_ISREG(file_stat->mode)) {
        uint64_t *slot = &device_kinds[file_stat->device % KNOWN_DEVICES];
        uint64_t known = LOAD(*slot);
        kind = known && known >> 8 == file_stat->device ? (enum file_kind)(known & 0xff)
                                                        : kind_of_filesystem(fd, file_stat->device);
        STORE(*slot, file_stat->device << 8 | kind);
    }
    if ((kind == KIND_OTHER || kind == KIND_LOCAL) && S_ISREG(file_stat->mode) && hinted_kind(fd) == KIND_LIFTED) {
        return KIND_LIFTED;
    }
    hint_kind(fd, kind);
    return kind;
}

enum file_kind kind_of(int fd, struct file_stat *file_stat)
{
    enum file_kind kind = hinted_kind(fd);
    return kind == KIND_LOCAL || kind == KIND_OTHER ? kind : look_up_kind(fd, file_stat);
}

void forget_descriptors(void)
{
    memset(descriptor_kinds, 0, sizeof descriptor_kinds);
    memset(device_kinds, 0, sizeof device_kinds);
}
