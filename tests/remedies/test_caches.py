"""Real libraries fill their caches in a small home. Afterwards they use and clean them, unguarded."""

import io
import os
import sys
import zipfile

import pytest

from elbowroom.limits.mounts import Mount
from elbowroom.supervisor.core.protected import CACHE, ProtectedPlaces, cache_obstacle
from support.hub import COMMIT, Hub
from support.spilling import contents, job, links

LARGE = 10_000_000
DOWNLOAD = f"""
    from huggingface_hub import hf_hub_download
    assert load(hf_hub_download("org/model", "small.bin")) == contents(0)
    assert load(hf_hub_download("org/model", "large.bin")) == contents(1, {LARGE})
"""


@pytest.fixture
def hub(disk, away, monkeypatch):
    """Also makes the small disk the home."""
    server = Hub()
    server.files = {"small.bin": contents(0), "large.bin": contents(1, LARGE)}
    for name in list(os.environ):
        if name.startswith(("HF_", "XDG_", "TORCH_", "PIP_")):
            monkeypatch.delenv(name)
    settings = {"HOME": disk, "HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1", "PIP_CONFIG_FILE": os.devnull}
    for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": 1, "PIP_DISABLE_PIP_VERSION_CHECK": 1}).items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def rescued(elbowroom, disk, away):
    def run(command):
        run = elbowroom("run", "--wait", "0", "--spill", away, *command)
        assert run.returncode == 0 and list(away.glob("*/*/*")), run

    return run


@pytest.fixture
def unguarded(elbowroom):
    def run(command):
        run = elbowroom.spawn(command[1:]).wait()
        assert run.returncode == 0, run
        return run.stdout

    return run


def wheel(size):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for number in range(size // 2_000_000):
            archive.writestr(f"heavy/{number}.bin", contents(number))
        archive.writestr("heavy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: heavy\nVersion: 1\n")
        archive.writestr("heavy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("heavy-1.dist-info/RECORD", "")
    return data.getvalue()


def test_hub_downloads(hub, rescued, unguarded):
    rescued(job(DOWNLOAD))
    clean_up = f"""
    from huggingface_hub import scan_cache_dir
    cache = scan_cache_dir()
    assert not cache.warnings and cache.size_on_disk == {LARGE} + len(contents(0)), cache
    cache.delete_revisions("{COMMIT}").execute()
    assert not scan_cache_dir().repos
    """
    unguarded(job(DOWNLOAD + clean_up))
    assert len(hub.fetched) == 2


@pytest.mark.slow
def test_datasets_maps_in_two_processes(hub, rescued, unguarded, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"seed": {seed}}}\n' for seed in range(100)))
    source = """
    import datasets
    def featurise(row):
        assert "AGAIN" not in __import__("os").environ
        return {"wave": __import__("random").Random(row["seed"]).randbytes(200_000)}
    rows = datasets.Dataset.from_json("rows.jsonl")
    mapped = rows.map(featurise, num_proc=2, writer_batch_size=5)
    assert all(row["wave"] == random.Random(row["seed"]).randbytes(200_000) for row in mapped)
    """
    rescued(job(source))
    unguarded(job("\n    os.environ['AGAIN'] = '1'" + source + "assert rows.cleanup_cache_files() == 2"))


@pytest.mark.slow
def test_torch_hub(hub, rescued, unguarded, tmp_path):
    import torch

    torch.save(torch.arange(LARGE // 8), data := io.BytesIO())
    hub.files["model.pt"] = data.getvalue()
    source = f"import torch; assert torch.hub.load_state_dict_from_url('{hub.url}/model.pt')[-1] == {LARGE // 8 - 1}"
    rescued(job(source))
    unguarded(job(source))
    assert len(hub.fetched) == 1


def test_pips_cache(hub, rescued, unguarded, disk):
    hub.files[name := "heavy-1-py3-none-any.whl"] = wheel(LARGE)
    pip = ["--", sys.executable, "-m", "pip"]
    download = [*pip, "download", "--no-index", "--trusted-host", "127.0.0.1", f"{hub.url}/{name}", "-d"]
    rescued([*download, "first"])
    unguarded([*download, "second"])
    unguarded([*pip, "cache", "purge"])
    assert len(hub.fetched) == 1 and not links(disk)


def test_pip_install_target_is_left_alone(hub, elbowroom, disk, away, tmp_path):
    (path := tmp_path / "heavy-1-py3-none-any.whl").write_bytes(wheel(LARGE))
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--target", disk / "libs", path]
    run = elbowroom("run", "--wait", "0", "--spill", away, "--", *install)
    assert run.returncode and "it is in a Python environment" in run.stderr and not links(disk), run


def test_the_verdict_names_the_cache_and_its_variable(hub, elbowroom, mounts, disk):
    run = elbowroom("run", "--wait", "0", "--spill", mounts.tmpfs("50m"), *job(DOWNLOAD))
    verdict = elbowroom.verdict()
    assert "a cache has to last" in run.stderr and verdict["pattern"] == "cache" and "HF_HOME" in verdict["fixes"][0]


@pytest.mark.parametrize(
    ("path", "marker", "place"),
    [
        (".cache/wandb/obj", None, CACHE),
        (".triton/cache/kernel.so", None, CACHE),
        (".local/share/wandb/artifacts/staging/tmp1", None, CACHE),
        (".cache/poetry/env/lib/a.so", ".cache/poetry/env/pyvenv.cfg", "a Python environment"),
        (".cache/uv/archive/a.so", None, "a cache that environments are linked from"),
        ("libs/heavy/a.so", "libs/heavy-1.dist-info/INSTALLER", "a Python environment"),
        ("out/model.pt", "out/unzipped-1.dist-info/METADATA", None),
    ],
)
def test_places(hub, disk, path, marker, place):
    if marker:
        (disk / marker).parent.mkdir(parents=True)
        (disk / marker).touch()
    assert ProtectedPlaces().holding(str(disk / path)) == place


def test_a_cache_that_others_can_reach_goes_only_where_they_can(mounts):
    top, mount = mounts.tmpfs("1m", at="/mnt"), Mount("/mnt", "ext4", "disk")
    for name, mode in (("models--a", 0o755), ("open", 0o711), ("private", 0o700)):
        (top / name).mkdir()
        (top / name).chmod(mode)
    assert cache_obstacle("/mnt/models--a/blob", mount, "/mnt/open", mount, "linux") is None
    assert "other users" in cache_obstacle("/mnt/models--a/blob", mount, "/mnt/private", mount, "linux")


def test_a_batch_leaves_a_caches_files_out_of_a_folder_that_does_not_last(elbowroom, mounts, disk, away):
    source = """
        for number in range(60):
            save(f".cache/{number}", number, 100_000); save(f"out/{number}", number, 100_000)
        print(*(folder for folder, _, _ in os.walk(sys.argv[1])))
    """
    memory = mounts.tmpfs("50m")
    run = elbowroom("run", "--wait", "0", "--spill", memory, "--spill", away, *job(source, memory), cwd=disk)
    assert run.returncode == 0 and "-out" in run.stdout and "-.cache" not in run.stdout, run
    assert list(away.glob("*/*-.cache/*"))
