#!/usr/bin/env python3
"""Checks elbowroom against cgroup v2, swap, Yama, a real ext4 quota and real NFS, in an emulated machine. Needs no root
or KVM.

The guest boots Debian's kernel, sees this machine's files read-only, and runs vm_check_guest.py with this Python. It
has no network card: its NFS server is on its own loopback. Needs qemu-system-x86, busybox-static, cpio, e2fsprogs, kmod
and quota, and for NFS iproute2, nfs-kernel-server and rpcbind, none of whose services need run here. apt fetches the
kernel, and nothing is installed.
"""

import argparse
import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

GUEST = Path(__file__).resolve().with_name("vm_check_guest.py")
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 zram lzo-rle quota_v2 nfsd nfsv3 nfsv4"
DISKS = {"vda": "256M", "vdb": None, "vdc": "256M", "vdd": "256M"}  # ext4 with quotas; vdb is for swap
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs dev /dev
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
mkdir /host/run/disk
mount -t ext4 -o usrquota /dev/vda /host/run/disk
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run HOME=/run
exec /bin/switch_root /host /bin/sh -c '"$@"; echo o > /proc/sysrq-trigger; while :; do :; done' sh {command}
"""
TIME_LIMIT_S = 3600


def program(name: str) -> str:
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin") or sys.exit(f"{name} is not installed")


def fetch_kernel(folder: Path) -> Path:
    depends = subprocess.run([program("apt-cache"), "depends", "linux-image-amd64"], capture_output=True, text=True)
    if not (package := re.search(r"Depends: (linux-image-\S+)", depends.stdout)):
        sys.exit("apt does not know linux-image-amd64; run apt-get update, or pass --kernel")
    subprocess.run(["apt-get", "-qq", "download", package[1]], cwd=folder, check=True)
    subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder / "kernel"], check=True)
    return folder / "kernel"


def modules_of(kernel: Path) -> list[Path]:
    """Each after those that it needs."""
    release = next(kernel.glob("lib/modules/*"), None) or sys.exit(f"{kernel} has no lib/modules")
    if not (release / "modules.dep").exists():
        subprocess.run([program("depmod"), "-b", kernel, release.name], check=True)
    command = [program("modprobe"), "-d", kernel, "-S", release.name, "--show-depends", "-a", *MODULES.split()]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return list(map(Path, dict.fromkeys(re.findall(r"^insmod (\S+)", listing, re.MULTILINE))))


def make_initramfs(folder: Path, kernel: Path, command: list[str]) -> Path:
    root = folder / "initramfs"
    for name in ("bin", "dev", "modules", "host"):
        (root / name).mkdir(parents=True)
    shutil.copy(program("busybox"), root / "bin")
    for number, module in enumerate(modules_of(kernel)):
        data = module.read_bytes()
        (root / "modules" / f"{number:02}.ko").write_bytes(lzma.decompress(data) if module.suffix == ".xz" else data)
    (root / "init").write_text(INIT.format(command=shlex.join(command)))
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*"))).encode()
    with open(folder / "initramfs.cpio", "wb") as archive:
        subprocess.run([program("cpio"), "-o", "-Hnewc", "--quiet"], input=names, stdout=archive, cwd=root, check=True)
    return folder / "initramfs.cpio"


def boot(folder: Path, kernel: Path, checks: list[str]) -> bool:
    for name, size in DISKS.items():
        with open(folder / name, "wb") as file:
            file.truncate(1 << 30)
        if size:
            mkfs = [program("mkfs.ext4"), "-q", "-m0", "-b4096", "-O", "quota", folder / name, size]
            subprocess.run(mkfs, check=True, stdout=subprocess.DEVNULL)
    image = next(kernel.glob("boot/vmlinuz-*"), None) or sys.exit(f"{kernel} has no boot/vmlinuz-*")
    command = [
        *(program("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "max", "-m", "2G", "-nic", "none"),
        *("-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", image, "-append", "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off"),
        *("-initrd", make_initramfs(folder, kernel, [sys.executable, "-B", "-u", str(GUEST), *checks])),
        *(word for name in DISKS for word in ("-drive", f"file={folder / name},format=raw,if=virtio,cache=unsafe")),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
    ]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as machine:
        alarm = threading.Timer(TIME_LIMIT_S, machine.kill)
        alarm.daemon = True
        alarm.start()
        for line in machine.stdout or ():
            print(line, end="", flush=True)
            passed |= line.strip() == "all checks passed"
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", help="names of checks, or patterns such as 'nfs4_*'; all by default")
    parser.add_argument("--kernel", type=Path, help="a linux-image package already unpacked with dpkg -x")
    args = parser.parse_args()
    program("setquota")
    with tempfile.TemporaryDirectory() as folder:
        kernel = args.kernel or fetch_kernel(Path(folder))
        boots = (
            [args.checks] if args.checks else [["[!v]*"], ["v1_*"]]
        )  # memory is on cgroup v1 or on v2 for a whole boot
        passes = [boot(Path(tempfile.mkdtemp(dir=folder)), kernel, checks) for checks in boots]
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
