"""Files that end too early, which is what a shortage or a kill leaves for the next run to find."""

from elbowroom.diagnosis.logs.rules.model import Context, Rule

RULES = [
    Rule(
        "truncated-file",
        "symptom",
        """
        failed finding central directory
        unexpected EOF, expected # more bytes
        pickle data was truncated
        truncated file: eof =
        {MetadataIncompleteBuffer|HeaderTooSmall|InvalidHeaderLength}
        while deserializing header: {incomplete metadata|header too small|invalid header length}
        file is too short to be an sstable
        truncated record at
        Read less bytes than requested
        Compressed file ended before the end-of-stream marker
        {image file is|file is|file was|file appears to be|file may be|archive is} truncated
        Truncated {File Read|file|tar archive|input file}
        {ReadError: unexpected end of data|Unexpected EOF in archive|Unexpected end of ZLIB input stream}
        {gzip|xz|zstd|bzip2}: * unexpected end of {file|input}
        Parquet {magic bytes not found in footer|file size is 0 bytes}
        Expected to {be able to|} read # {metadata|} bytes
        Tried reading schema message, was null or length 0
        Failed to read all data for array
        {No data left in file|EOF: reading array|mmap length is greater than file size}
        End-of-central-directory signature not found
        Consistency check failed: file should be of size
        data is not within the file bounds
        {file|archive|checkpoint|download|shard|stream} {is|was|got|has been|seems|seems to be|looks} truncated
        {file|archive|checkpoint} {is|was} {empty,|corrupt or|corrupted or|damaged or} truncated
        truncated {compressed|gzip|zip|Bzip2-compressed|Xz-compressed|Zlib-compressed|Zstd-compressed} {stream|file}
        {File is too small to be a well-formed file|Unexpected EOF encountered reading from file}
        {file not fully covered|file seems not fully written}
        {End of file in the middle of|smaller than the minimum file footer}
        {file|archive|input|download} is {probably|possibly|likely|apparently} truncated
        {file|marshal data} too short
        {file|archive|checkpoint} {ended|ends} {prematurely|unexpectedly|early}
        {pickle exhausted before end|Read fewer bytes than requested|File is smaller than indicated}
        {incomplete or truncated|truncated or incomplete|truncated or corrupt|truncated or corrupted}
        {cannot mmap an empty file|unexpectedly reached end of file|EOF marker is absent|too small length: #}
        """,
    ),
    Rule(
        "truncated-file",
        "guess",
        """
        File is not a zip file
        database disk image is malformed
        PytorchStreamReader failed reading * {archive is corrupted|not a ZIP archive|file read failed}
        inline_container.cc * file not found: archive/
        {Bad CRC-32 for file|broken data stream when reading}
        {checkpoint|archive} {is|was} too short
        {file signature not found|bad object header version number|moov atom not found}
        storage has wrong {byte|} size
        {file|checkpoint|archive|download} {is|was|appears to be|seems to be|may be|might be} {incomplete|truncated}
        {incomplete|partial|truncated|corrupt|corrupted} {safetensors|checkpoint|model|weights|} file detected
        {premature|unexpected} end of {file|archive|stream|input stream|JPEG file}
        {file|checkpoint|archive|download} {is|was} {smaller|shorter} than {expected|the expected}
        expected # bytes * {file has|got|read|found} only
        {Protobuf parsing failed|DecodeError: Error parsing message|corrupted record at|Unpack failed: incomplete input}
        {file is too small to be|truncated header|truncated record}
        {corrupt/incomplete|incomplete/corrupt|incomplete or corrupt|incomplete or corrupted}
        read error: read # blocks instead of
        read error in * # != #
        {readRDS|load}(* error reading from connection
        {Not an Arrow file|OSError: could not read bytes|ReadError: empty file|DecodeError: Truncated message}
        {file|checkpoint|archive|download} {is|was|may be|might be} {corrupt|corrupted|damaged} or incomplete
        retrieval incomplete: got only
        {HeaderTooLarge|deserializing header: header too large|EOF inside string starting at|premature end}
        {Feather file footer incomplete|Unexpected end of pickler archive|Short read from|unexpected end of data}
        {failed to read tensor data|model_proto->ParseFromArray|failed to fill whole buffer|(corrupt file?)}
        {checksum|SHA256|MD5} {does not|doesn't|did not|does not not} match
        {invalid hash value (expected|checksum mismatch|NonMatchingChecksumError}
        Wheel * is invalid.
        {file|checkpoint|archive|download|model} {is|was|may be|might be|is probably|is likely} {corrupt|corrupted}
        """,
        says="A file could not be read: it is damaged, or not of the kind that the job expects.",
    ),
    Rule("none", "symptom", "Ran out of input\nEOFError\ncannot reshape array of size\nunexpected EOF", tag="eof"),
    # Fewer bytes than a header promised. Anywhere but in a reader, these are mistakes of the program's.
    Rule(
        "none",
        "symptom",
        """
        {must be divisible by # to view|is invalid for input of size|buffer is smaller than requested size}
        {buffer size must be a multiple of element size|buffer is too small for requested array}
        {offset must be non-negative and no greater than buffer|unpack requires a buffer of}
        """,
        tag="too-few-bytes",
    ),
    Rule("none", "guess", "JSONDecodeError: Unterminated string\nEOF while parsing a", tag="cut-json"),
    Rule("none", "guess", "[Errno 22] Invalid argument", tag="bad-seek"),
]

CONTEXTS = [
    Context(
        "truncated-file",
        "line",
        "{syntax error|SyntaxError|Corrupt JPEG data|log file|log stream|output stream|okhttp}",
        "{Content-Length|connection reset|connection closed|socket}",
        cause="none",
    ),
    # What comes through a pipe ends early because the sender died.
    Context(
        "eof truncated-file", "call", "multiprocessing{/|\\}{spawn|connection|reduction|forkserver}.py", cause="none"
    ),
    Context(
        "eof",
        "call",
        "{torch.load|pickle.load|pkl.load|joblib.load|_legacy_load|read_array|read_pickle|numpy_pickle.py}",
        "serialization.py * in {load|_load}\nwhile {reading|loading} {the|} {model|file|weights|checkpoint}",
        cause="truncated-file",
    ),
    Context(
        "too-few-bytes eof",
        "call",
        "{safetensors/torch.py|safetensors\\torch.py|get_tensor|gguf_reader.py|_rebuild_tensor|indexed_dataset.py}",
        "{np|numpy|torch}.{fromfile|frombuffer|memmap|load}(",
        cause="truncated-file",
        says="A file holds fewer bytes than its reader expects.",
    ),
    Context(
        "cut-json",
        "traceback",
        "{load_from_json|from_json_file|from_file|from_pretrained}\njson.load(",
        cause="truncated-file",
    ),
    Context(
        "bad-seek",
        "call",
        "{PyTorchFileReader|_open_zipfile_reader}",
        cause="truncated-file",
        says="torch could not find its way in a checkpoint, as happens when the file was cut short.",
    ),
    Context("eof", "line", "Ran out of input", cause="truncated-file"),
]
