"""The table of written files alone, on real files."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elbowroom.libc import born_ns
from elbowroom.protocol.events import EXCHANGE, FOLDER, NEW_NAME, EventKind
from elbowroom.supervisor.core import files
from elbowroom.supervisor.core.mounts import Mounts
from elbowroom.supervisor.core.preload import LIBRARY
from elbowroom.supervisor.core.renames import PathMap
from elbowroom.text import is_within
from support.bare_run import bare_run, event
from support.jobs import python

PATHS = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=3).map(lambda names: "/" + "/".join(names))


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(files, "TRACKED_FILES", 200)
    monkeypatch.setattr(files, "MOST_FILES", 1000)
    monkeypatch.setattr(files, "_FEW_FILES", 50)
    return files.FileTable(Mounts(), lambda path: None, lambda: [os.getpid()])


def write(table, path, size=0, flags=NEW_NAME):
    path.parent.mkdir(exist_ok=True)
    with open(path, "ab") as file:
        file.write(bytes(size))
    status = path.stat()
    identity = {"device": status.st_dev, "inode": status.st_ino, "born_ns": born_ns(str(path))}
    table.apply(event(EventKind.WRITE, path, flags=flags)._replace(**identity))
    return table.get(str(path))


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "look"]), PATHS), max_size=40))
def test_a_path_map_finds_what_a_search_finds(steps):
    paths, model = PathMap(), set()
    for action, path in steps:
        if action == "add":
            paths[path] = None
            model.add(path)
        elif action == "remove":
            paths.pop(path, None)
            model.discard(path)
        else:
            assert sorted(paths.within(path)) == sorted(each for each in model if is_within(each, path))
    assert set(paths) == model


def test_files_follow_their_folders(table, tmp_path):
    one, two, beside = (write(table, tmp_path / folder / "f") for folder in ("a", "b", "ab"))
    table.apply(event(EventKind.MKDIR, tmp_path / "a"))
    table.apply(event(EventKind.RENAME, tmp_path / "a", tmp_path / "b", EXCHANGE | FOLDER))
    table.apply(event(EventKind.RENAME, tmp_path / "b", tmp_path / "c", FOLDER))
    assert [table.get(f"{tmp_path}/{folder}/f") for folder in ("a", "b", "c", "ab")] == [two, None, one, beside]
    assert one.path == f"{tmp_path}/c/f" and table.totals(one.mount)[0] == 3
    assert table.made_folder(f"{tmp_path}/c") and not table.made_folder(f"{tmp_path}/a")


@pytest.mark.parametrize("flags", [0, NEW_NAME])
def test_a_rename_that_a_look_finds_before_its_event_still_tells_what_it_replaced(table, tmp_path, flags):
    file = write(table, tmp_path / "tmp")
    os.replace(tmp_path / "tmp", tmp_path / "model.1.pth")
    table.refresh()
    table.apply(event(EventKind.RENAME, tmp_path / "tmp", tmp_path / "model.1.pth", flags))
    assert table.get(f"{tmp_path}/model.1.pth") is file and file.replaced == (not flags)


def test_a_crowd_of_tiny_files_pushes_out_nothing_that_matters(table, tmp_path):
    output, log = write(table, tmp_path / "crowd/index.bin"), write(table, tmp_path / "crowd/log")
    kept = [output, write(table, tmp_path / "crowd/frame.jpg", 8192), write(table, tmp_path / "save/state.json")]
    with open(output.path, "ab", buffering=0) as still_open:
        for number in range(700):
            write(table, tmp_path / f"crowd/{number}")
        still_open.write(bytes(1 << 16))
        table.refresh()
    assert len(table.all()) < 300 and all(table.get(file.path) is file for file in kept)
    assert table.totals(output.mount) == (704, 8192 + (1 << 16))
    assert table.get(log.path) is None
    assert write(table, tmp_path / "crowd/log", 1 << 16, flags=0).created == bool(log.born_ns)
    assert not write(table, tmp_path / "crowd/strangers", flags=0).created


def test_past_its_bound_the_table_keeps_the_largest(table, tmp_path):
    large = write(table, tmp_path / "large", 1 << 16)
    for number in range(1500):
        write(table, tmp_path / f"{number}/f")
    assert len(table.all()) <= 1100 and table.get(large.path) is large and table.totals(large.mount)[0] == 1501


@pytest.fixture
def crowd(table, tmp_path):
    """A folder whose next new files are deferred."""
    for number in range(350):
        write(table, tmp_path / f"crowd/{number}", 1)
    table.refresh()
    return tmp_path / "crowd"


def test_a_look_lets_in_the_deferred_files_that_matter(table, crowd):
    assert [write(table, crowd / name, size) for name, size in [("tiny", 1), ("large", 8192), ("open", 0)]] == [
        None
    ] * 3
    with open(crowd / "open", "ab"):
        table.refresh()
    large = table.get(f"{crowd}/large")
    assert large.created and large.size == 8192 and table.get(f"{crowd}/open") and not table.get(f"{crowd}/tiny")
    assert table.totals(large.mount) == (353, sum(path.stat().st_blocks * 512 for path in crowd.iterdir()))


def test_a_deferred_file_misses_no_read_and_no_rename(table, crowd):
    assert write(table, crowd / "tmp", 8192) is None
    table.apply(event(EventKind.RENAME, crowd / "tmp", crowd / "model.pt", NEW_NAME))
    assert write(table, crowd / "read", 8192) is None
    table.apply(event(EventKind.READ, crowd / "read"))
    assert table.get(f"{crowd}/model.pt").created and table.get(f"{crowd}/read").read_back
    assert write(table, crowd / ".tmpAb12cd")  # where safetensors stages a save


def test_files_that_were_only_counted_leave_the_totals(table, crowd):
    mount = table.all()[0].mount
    for path in crowd.iterdir():
        table.apply(event(EventKind.UNLINK, path))
    assert table.totals(mount) == (0, 0)


def test_a_file_with_two_names_is_counted_once(table, tmp_path):
    last = write(table, tmp_path / "last.pth", 8192)
    table.refresh()
    table.add_second_name(last, f"{tmp_path}/checkpoint-1.pth")
    assert table.totals(last.mount) == (1, 8192)
    table.apply(event(EventKind.UNLINK, last.path))
    assert table.totals(last.mount) == (1, 8192)
    table.apply(event(EventKind.UNLINK, tmp_path / "checkpoint-1.pth"))
    assert table.totals(last.mount) == (0, 0)


def test_new_files_are_reported_under_their_real_paths(tmp_path):
    """Each burst is within the time for which the library trusts a folder's path."""
    source = """
        import os
        def burst(*names): [open(name, "w").close() for name in names]
        os.mkdir("out"); burst("out/a", "./out/b", os.path.abspath("out/c"))
        os.rename("out", "moved"); os.symlink("moved", "out"); burst("out/d", "out/e")
        os.symlink("../behind", "moved/link"); burst("moved/f", "moved/link", "moved/g", "moved/../h", "i")
        os.chdir("out"); burst("j")
    """
    run = bare_run()
    variables = {"LD_PRELOAD": LIBRARY, "ELBOWROOM_SOCKET": run.socket_name, "ELBOWROOM_PAGE": run.shared.path}
    subprocess.run(python(source), cwd=tmp_path, env=variables, check=True)
    made = [each for each in run.shared.events() if each.kind == EventKind.WRITE and each.flags & NEW_NAME]
    expected = "out/a out/b out/c moved/d moved/e moved/f behind moved/g h i moved/j"
    assert [each.path for each in made] == [f"{tmp_path}/{name}" for name in expected.split()]
