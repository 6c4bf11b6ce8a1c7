"""What a filesystem's type says about it. A type that is not listed is remote, since nobody can list all of those."""

# native/core/descriptors.c has these by their magic numbers, and a test holds the two lists together.
LOCAL_TYPES = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "reiserfs", "jfs", "overlay", "aufs"}
    | {"vfat", "msdos", "exfat", "ntfs3", "ecryptfs", "squashfs", "erofs", "iso9660", "tmpfs", "devtmpfs", "rootfs"}
)
# The library needs no list of these: it knows them by their having no size, or does not run where they are found.
_KERNEL_TYPES = frozenset({"ramfs", "hugetlbfs", "proc", "sysfs", "cgroup", "cgroup2", "devpts", "mqueue", "nsfs"})
_OTHER_SYSTEMS_TYPES = frozenset({"apfs", "hfs", "devfs", "ufs", "NTFS", "ReFS", "FAT32", "exFAT"})

BUCKET_TYPE = "fuse.rclone"
_HOST_SHARES = ("9p", "virtiofs")  # a virtual machine's view of its own host
_NETWORK_FUSE = frozenset(
    {"sshfs", "glusterfs", "ceph", "ceph-fuse", "s3fs", "gcsfuse", "juicefs", "rclone", "daos", "quobyte"}
    | {"mfs", "lizardfs", "seaweedfs", "alluxio-fuse", "blobfuse", "blobfuse2", "goofys", "geesefs", "cubefs"}
)


def is_remote_type(fstype: str) -> bool:
    """Network, FUSE or unknown: other nodes may see it, and its errors may come late."""
    return not (fstype in LOCAL_TYPES or fstype in _KERNEL_TYPES or fstype in _OTHER_SYSTEMS_TYPES)


def is_cluster_type(fstype: str) -> bool:
    """The remote types from which a link to one node's own disk is refused. Most FUSE mounts serve a single machine."""
    if fstype.startswith("fuse"):
        return fstype.partition(".")[2] in _NETWORK_FUSE
    return is_remote_type(fstype) and fstype not in _HOST_SHARES
