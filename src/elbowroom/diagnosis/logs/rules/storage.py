"""Disks, quotas, inodes and caps on a file's size."""

from elbowroom.diagnosis.logs.phrases import Around, Phrase
from elbowroom.diagnosis.logs.rules import translated
from elbowroom.diagnosis.logs.rules.model import Rule, death_by_signal, errno_wordings

# A row of `df -i` with nothing free. Only the header tells it from a row of `df -k`.
NO_FREE_INODES = Phrase(
    r"iuse%[^\n]{0,40}(?:\n[^\n%]{1,200}%[^\n%]{1,200}){0,40}?\n[^\n%]{1,200} 100% +/(?!snap)", anchor="iuse"
)

_NO_REASON = "A write failed without a reason, as it does on a full disk, but also on a faulty mount."

RULES = [
    Rule("inodes", "guess", NO_FREE_INODES),
    Rule(
        "quota",
        "proof",
        """
        {Disk|Disc} quota exceeded
        DSQuotaExceededException
        NSQuotaExceededException
        Drive storage quota has been exceeded
        """,
        tag="edquot",
    ),
    Rule(
        "quota",
        "sign",
        *errno_wordings(122),
        "EDQUOT",
        translated.OVER_QUOTA,
        tag="edquot",
    ),
    Rule(
        "quota",
        "sign",
        """
        {repository|account|LFS} storage limit reached
        {storage|Drive} quota has been {hit|exceeded|reached}
        {FilesystemQuotaExceeded|kind: QuotaExceeded|storageQuotaExceeded}
        {storage|disk|diskspace|file|inode|block} quota {exceeded|is exceeded|reached|has been exceeded|limit reached}
        {diskspace|namespace} quota * is exceeded
        exceeded {your|the|its} {disk|storage} {space|} quota
        over {disk|your disk} quota
        write failed, {user|group|project} {block|file} limit reached
        WinError 1295
        """,
    ),
    Rule(
        "inodes",
        "sign",
        "index full, reach max htree level\nDirectory index full",
        says="One folder holds more names than ext4 can index, though the disk may have room.",
        also=("disk",),
        fixes=("Spread the files over subfolders, or ask an administrator to run `tune2fs -O large_dir DEVICE`.",),
    ),
    Rule(
        "inodes",
        "sign",
        """
        {no|out of|not enough|insufficient} {free|} inodes
        low on resource: inodes
        inode{s|} {exhausted|exhaustion|limit reached|limit exceeded}
        MaxDirectoryItemsExceededException
        """,
    ),
    Rule(
        "file-size",
        "proof",
        "MDB_MAP_FULL\nEnvironment mapsize limit reached\nlmdb.MapFullError",
        says="The LMDB database reached the map_size that it was opened with.",
        fixes=("Open it with a larger map_size, as in lmdb.open(path, map_size=2**40); on Linux the file is sparse.",),
    ),
    Rule(
        "file-size",
        "sign",
        """
        exceeds {the|} maximum protobuf size
        exceeded maximum protobuf size
        {GraphDef|proto} cannot be larger than 2GB
        tensor proto whose content is larger than 2GB
        {proto|protobuf|model} {size|} {is larger than|exceeds} {the|} {2GB|2 GB|2GiB}
        larger than the 2GiB limit imposed by the protobuf
        protobuf of model is too large
        """,
        says="One protobuf message would pass the format's limit of 2 GB.",
        fixes=("Keep the weights outside the graph: SavedModel variables, or ONNX's save_as_external_data=True.",),
    ),
    Rule(
        "file-size",
        "sign",
        """
        {cannot serialize|serializing} a {bytes object|string} larger than {4 GiB|4GiB|4GB|2 GiB}
        format requires {0|-2147483648} <= number <= {4294967295|2147483647}
        string longer than 2147483647 bytes
        """,
        says="One object passed the 2 or 4 GiB that a 32-bit length can hold.",
        fixes=("Split the object, or save with pickle protocol 4, as in torch.save(obj, path, pickle_protocol=4).",),
    ),
    Rule(
        "file-size",
        "symptom",
        """
        {exceeded|exceeds} ZIP64 limit
        would require ZIP64 extensions
        File size too large, try using force_zip64
        """,
        says="A file grew past what the zip archive was opened to hold.",
        also=("disk", "quota"),
        fixes=("Check that the archive is not inside the tree being zipped; otherwise pass force_zip64=True.",),
    ),
    Rule("file-size", "proof", "[Errno 27] File too large\nFile size limit exceeded\nFile too large (os error 27)"),
    Rule(
        "file-size",
        "sign",
        *errno_wordings(27),
        *death_by_signal(25),
        translated.FILE_TOO_LARGE,
        """
        File {is|} too {large|big}
        {EFBIG|SIGXFSZ|FileTooLarge|MAX_FILE_SIZE_EXCEEDED|EntityTooLarge|WinError 223}
        exceeds the maximum {allowed|} {file|object} size
        file {size|} exceeds the {limit|maximum|size limit}
        exceeded max{imum|} {file|} size * bytes
        too large for the destination file system
        """,
    ),
    Rule(
        "disk",
        "proof",
        """
        low on resource: ephemeral-storage
        ephemeral local storage usage exceeds
        exceeded its local ephemeral storage limit
        Usage of EmptyDir volume * exceeds the limit
        """,
        says="Kubernetes evicted the pod for the room that it took on the node's disk.",
        fixes=("Raise the pod's ephemeral-storage, or write checkpoints and caches to a persistent volume.",),
        out_of_reach=True,
    ),
    Rule(
        "disk",
        "sign",
        "OutOfDiskError\nLocal disk is full\nis over #% full, available space",
    ),
    Rule(
        "disk",
        "proof",
        """
        There is not enough space on the disk
        There isn't enough space on the disk
        because the volume * is out of space
        """,
    ),
    Rule(
        "disk",
        "sign",
        *errno_wordings(28),
        """
        No space left on {device|the device|disk}
        No space left
        {ENOSPC|StorageFull}
        """,
        translated.NO_SPACE,
        tag="enospc",
        also=("inodes", "shm"),
    ),
    Rule("none", "symptom", "Unknown error -1", tag="no-errno"),
    Rule("disk", "warning", "Not enough free disk space to download the file\nlow {on|} disk space\nDiskPressure=True"),
    Rule(
        "disk",
        "sign",
        """
        database or disk is full
        {SQLITE_FULL|ERROR_DISK_FULL|DiskFull|NoSpaceLeft|WinError 112|os error 112|0x80070070|磁盘空间不足}
        {Out of space on disk|AWS_ERROR_NO_SPACE|No space left in device|not enough space available on the file system}
        {disk|filesystem|file system|volume|drive} {is|was|} full
        {not enough|insufficient|out of|no more|no enough} {free|available|} {disk|storage} space
        {not enough|insufficient} {free|} space {on|in|left on|available on} {the|} {disk|device|drive|volume}
        {don't|doesn't|do not|does not} have enough {free|free disk|disk} space
        {disk|storage} space {is|} {exhausted|insufficient|not enough}
        ran out of {disk|space}
        {had condition:|low on resource:} {[DiskPressure]|nodefs|imagefs}
        No space available in any of the local directories
        Could not find any valid local directory
        # local-dirs {are bad|usable space is below}
        use an instance type with more disk
        Got error 28 from storage engine
        tried to use more disk space than is available
        {not enough|insufficient|no} {free|} {space|room} to {write|save|store|download|extract|copy|install|unpack}
        {disk|storage} {capacity|space|usage} {has been|was|is|} {reached|exceeded|used up}
        {Insufficient Storage|no free space|no disk space|free disk space is too low|database is full}
        {disk usage|disk space|scratch space} {limit|} exceeded
        {exceeded allocated disk|spool usage job total|FreeDiskSpaceFailed|Replicas low on disk|Out-of-disk}
        taint * node.kubernetes.io/disk-pressure
        {more space needed on the|free data blocks which is less than|minimum free drive threshold}
        The table * is full
        """,
        also=("quota",),
    ),
    Rule(
        "disk",
        "symptom",
        """
        PytorchStreamWriter failed writing file
        unexpected pos # vs #
        """,
        Phrase(r"write\(\): fd \d{1,9} failed with(?! input/output)", anchor="write(): fd failed with"),
        tag="hidden-errno",
        says="A write failed and torch hides the reason: most often a full disk, else a quota or a size cap.",
        also=("quota", "file-size"),
    ),
    Rule(
        "disk",
        "symptom",
        # TensorFlow gives ENOSPC, EDQUOT and EMFILE one name, and old versions add only the path.
        Phrase(
            r"resource ?exhausted(?:error)?[^:\r\n]{0,30}: ?[\w.:-]{0,80}[/\\][^\s;]{1,400}(?=[\r\n])",
            anchor="resourceexhausted",
        ),
        """
        # requested and # written
        problem writing element # to file
        Not enough free space to write # bytes
        failed to write whole buffer
        {mdb_txn_commit|mdb_put}: Input/output error
        Check failed: mdb * ({28|112} vs. 0)
        TIFFAppendToStrip: Write error
        basic_ios::clear: iostream error
        Check failed: * fwrite
        """,
        tag="hidden-errno",
        says="A write stopped short without a reason, most often because the disk is full.",
        also=("quota", "file-size"),
    ),
    Rule(
        "disk",
        "guess",
        # The reason is in the system's language, and garbled; LMDB on Windows takes its whole map_size at once.
        Phrase("lmdb\\.error: [^\r\n]{0,300}\ufffd", anchor="lmdb.error"),
        """
        No usable temporary directory found
        libpng error: Write Error
        {save|saveRDS}(* error writing to connection
        Can't {write data|synchronously write data|prepare for writing data} (file write failed
        write(): fd # failed with Input/output error
        unable to extend file properly
        Failure writing output to destination
        Cannot write to * (Success)
        {encoder error -2 when writing|could only be replicated to 0 nodes}
        OperationalError{:|)} disk I/O error
        """,
        tag="no-reason",
        says=_NO_REASON,
        also=("quota",),
    ),
    Rule(
        "disk",
        "guess",
        # A reason, had there been one, would follow a colon.
        *(
            Phrase(rf"{words}\b(?![^\r\n]{{0,400}}(?:: |because|due to))", anchor=words)
            for words in (
                "error writing",
                "failed writing",
                "write error",
                "write failed",
                "failed to write",
                "short write",
                "unable to write",
                "could not write",
                "error during write",
                "error while writing",
            )
        ),
        Around("write", lead="(?:incomplete|partial) ", trail=r"(?: was| is)? (?:incomplete|truncated)\b"),
        "wrote {only|} # {of|out of} # bytes\nNetCDF: HDF error",
        tag="some-write",
        says=_NO_REASON,
        also=("quota",),
    ),
]
