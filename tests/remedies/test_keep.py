"""`--keep`, through the real command on real small filesystems."""

import pytest

from support.cramped import fill
from support.spilling import contents, is_whole, job, links, names, targets


def keep(elbowroom, disk, source, count=1, *flags, **options):
    return elbowroom("run", "--wait", "0", "--keep", count, *flags, *job(source), cwd=disk, **options)


def models(*numbers):
    return [f"model.{number}.pth" for number in numbers]


def test_deletes_the_oldest_and_no_more_than_needed(elbowroom, disk):
    run = keep(elbowroom, disk, "saves(range(1, 8))")
    assert run.returncode == 0 and names(disk) == models(5, 6, 7), run
    assert run.stderr.index("reading those back will then fail") < run.stderr.index("deleted model.1.pth")
    assert [record["path"] for record in elbowroom.journal().all("remedy", action="delete")] == [
        str(disk / name) for name in models(1, 2, 3, 4)
    ]


def test_warns_by_the_third_save_and_deletes_nothing_while_there_is_room(elbowroom, disk, tmp_path):
    run = elbowroom.start(
        "run", "--keep", "1", *job("saves([1, 2, 3]); wait_for(sys.argv[1])", tmp_path / "go"), cwd=disk
    )
    run.expect("--keep deletes the oldest of model.*.pth, down to the newest 1")
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and names(disk) == models(1, 2, 3)


def test_never_goes_below_the_newest_whole_ones(elbowroom, disk):
    run = keep(elbowroom, disk, "saves(range(1, 8))", 3)
    assert run.returncode == 1 and all(is_whole(disk / f"model.{n}.pth", n) for n in (1, 2, 3)), run


@pytest.mark.parametrize(
    "pattern", ["checkpoint-{}00/model.safetensors", "epoch={0}-step={0}00.ckpt", "step_{}/state/model.pt"]
)
def test_knows_the_usual_layouts(elbowroom, disk, pattern):
    run = keep(elbowroom, disk, f"saves(range(1, 6), {pattern!r})")
    assert run.returncode == 0 and names(disk) == [pattern.format(n).split("/")[0] for n in (3, 4, 5)], run


def test_knows_orbax(elbowroom, disk):
    source = """
        for step in range(10, 15):
            save(f"{step}.orbax-checkpoint-tmp-0/default/d/abc", step)
            save(f"{step}.orbax-checkpoint-tmp-0/_CHECKPOINT_METADATA", 0, 10)
            os.rename(f"{step}.orbax-checkpoint-tmp-0", str(step))
    """
    run = keep(elbowroom, disk, source)
    assert run.returncode == 0 and names(disk) == ["12", "13", "14"], run


@pytest.mark.parametrize(
    "pattern",
    [
        "model-0000{}-of-00005.safetensors",
        "model{}-mp8.safetensors",
        "rank_{}.pt",
        "__{}_0.distcp",
        "part-000{}.parquet",
        "epoch={0}-val_loss=0.{0}.ckpt",
    ],
)
def test_shards_data_and_ranked_saves_are_kept(elbowroom, disk, pattern):
    run = keep(elbowroom, disk, f"saves(range(1, 6), {pattern!r})")
    assert run.returncode == 1 and all(is_whole(disk / pattern.format(n), n) for n in (1, 2, 3)), run


@pytest.mark.parametrize(
    "protect",
    [
        "os.symlink('checkpoint-1', 'chosen')",
        "os.symlink(os.path.abspath('checkpoint-1/model.pt'), sys.argv[1] + '/far')",
        "os.symlink(os.path.abspath('checkpoint-1'), (t := sys.argv[1]) + '/x'); os.rename(t, t + '2')",
        "os.symlink(os.path.abspath('checkpoint-1'), (t := sys.argv[1]) + '/x');"
        "[(os.symlink(t, f'{t}/{n}'), n % 2000 or time.sleep(0.3)) for n in range(10_001)]",
        "os.system('export LD_PRELOAD=; mkdir mine; ln -s ../checkpoint-1 mine/good')",
        "os.system('LD_PRELOAD= sh -c \"exec 3< checkpoint-1/model.pt; sleep 20 &\"')",
        "os.link('checkpoint-1/model.pt', 'twin')",
        "open('latest', 'w').write('checkpoint-1')",
        "open('latest_checkpointed_iteration.txt', 'w').write('1')",
        "open('checkpoint-3/trainer_state.json', 'w').write('{\"best_model_checkpoint\": \"./checkpoint-1\"}')",
        "save('checkpoint-1/is_best', 0, 1)",
        "os.system('LD_PRELOAD= touch checkpoint-1/notes.txt')",
    ],
    ids=[
        "symlink",
        "far symlink",
        "moved symlink",
        "many symlinks",
        "user's symlink",
        "open",
        "hard link",
        "deepspeed",
        "megatron",
        "trainer",
        "best",
        "stranger",
    ],
)
def test_spares_what_is_still_wanted(elbowroom, disk, tmp_path, protect):
    source = f"saves([1, 2, 3], 'checkpoint-{{}}/model.pt'); {protect}; saves([4], 'checkpoint-{{}}/model.pt')"
    (far := tmp_path / "far/away").mkdir(parents=True)
    run = elbowroom("run", "--wait", "0", "--keep", "1", *job(source, far), cwd=disk)
    assert run.returncode == 0 and is_whole(disk / "checkpoint-1/model.pt", 1), run
    assert not (disk / "checkpoint-2").exists()


def test_spares_what_lightnings_newest_save_names(elbowroom, disk):
    source = """
        import pickle, zipfile
        for step in range(1, 6):
            with zipfile.ZipFile(f"epoch={step}.ckpt", "w") as archive:
                archive.writestr("archive/data.pkl", pickle.dumps({"best_model_path": os.path.abspath("epoch=1.ckpt")}))
                archive.writestr("archive/data/0", contents(step))
    """
    run = keep(elbowroom, disk, source)
    assert run.returncode == 0 and names(disk) == ["epoch=1.ckpt", "epoch=4.ckpt", "epoch=5.ckpt"], run


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_works_with_no_byte_free(elbowroom, mounts, tmp_path, kind):
    disk = mounts.ext4("32m") if kind == "ext4" else mounts.xfs()
    source = "saves([1, 2, 3], P := 'step_{}/model.pt'); wait_for(sys.argv[1]); saves([4], P)"
    run = elbowroom.start("run", "--wait", "0", "--keep", "1", *job(source, tmp_path / "go"), cwd=disk)
    run.expect("--keep deletes")
    fill(disk)
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and not (disk / "step_1").exists(), run
    assert is_whole(disk / "step_3/model.pt", 3) and is_whole(disk / "step_4/model.pt", 4)


@pytest.mark.parametrize("how", ["pass", "saves([1])", "save('tmp', 1); os.replace('tmp', 'model.1.pth')"])
def test_spares_names_from_before_the_run(elbowroom, mounts, how):
    disk = mounts.tmpfs("9m")
    (disk / "model.1.pth").write_bytes(contents(1))
    run = keep(elbowroom, disk, f"{how}; saves(range(2, 7))")
    assert run.returncode == 0 and names(disk) == models(1, 4, 5, 6), run


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_spares_a_series_that_was_read_back(elbowroom, disk, mode):
    run = keep(elbowroom, disk, f"saves([1, 2, 3]); open('model.2.pth', '{mode}').read(); saves([4])")
    assert run.returncode == 1 and "read them back" in run.stderr and names(disk) == models(1, 2, 3, 4), run


def test_a_read_of_an_older_save_by_safetensors_counts(elbowroom, disk):
    source = """
        import numpy, safetensors.numpy as st
        for step in range(1, 5):
            st.save_file({"x": numpy.full(500_000, step, "f4")}, f"model.{step}.safetensors")
            step == 2 and st.load_file("model.1.safetensors")
    """
    run = keep(elbowroom, disk, source)
    assert run.returncode == 1 and "read them back" in run.stderr and (disk / "model.1.safetensors").exists(), run


def test_a_read_of_a_spilled_save_by_another_name_counts(elbowroom, mounts, disk):
    source = "saves(range(1, 5)); os.symlink('model.1.pth', 'x'); load('x'); os.remove('x'); saves(range(5, 8))"
    run = keep(elbowroom, disk, source, 1, "--spill", mounts.tmpfs("3m"))
    assert run.returncode == 1 and "read them back" in run.stderr and is_whole(disk / "model.1.pth", 1), run


@pytest.mark.parametrize("call", ["load", "os.path.getsize"])
def test_a_file_that_the_job_misses_is_the_verdict(elbowroom, disk, call):
    run = keep(elbowroom, disk, f"saves(range(1, 6)); {call}('model.1.pth')")
    assert run.returncode == 1 and elbowroom.journal().last("missed")["path"] == str(disk / "model.1.pth")
    assert "--keep" in elbowroom.verdict()["summary"]


@pytest.mark.parametrize("call", ["os.remove(name)", "subprocess.run(['rm', os.path.abspath(name)], check=True)"])
def test_a_job_that_keeps_more_saves_than_fit_can_go_on_removing_its_oldest(elbowroom, disk, call):
    source = f"""
        import subprocess
        for step in range(1, 10):
            saves([step])
            if step > 5:
                name = f"model.{{step - 5}}.pth"
                {call}
        for name in ("model.1.pth", "model.0.pth"):
            try:
                os.remove(name)
            except FileNotFoundError:
                print("no", name)
    """
    run = keep(elbowroom, disk, source)
    assert run.returncode == 0 and names(disk) == models(7, 8, 9), run
    assert run.stdout.endswith("no model.1.pth\nno model.0.pth\n")


def test_a_job_can_remove_a_folder_that_keep_took_in_any_usual_way_but_not_read_it(elbowroom, disk):
    source = """
        import subprocess
        saves(range(1, 9), "step_{}/inner/model.pt")
        assert not os.path.exists("step_5")
        shutil.rmtree("step_1")
        shutil.rmtree(os.path.abspath("step_2") + "/")
        subprocess.run(["rm", "-r", "step_3"], check=True)
        os.remove("step_4/inner/model.pt"), os.rmdir("step_4/inner"), os.rmdir("step_4")
        for call, name in (shutil.rmtree, "step_1"), (shutil.rmtree, "step_0"), (os.listdir, "step_5"):
            try:
                call(name)
            except FileNotFoundError:
                print("no", name)
        assert subprocess.run(["tar", "cf", os.devnull, "step_5"]).returncode
    """
    run = keep(elbowroom, disk, source)
    assert run.returncode == 0 and names(disk) == ["step_6", "step_7", "step_8"], run
    assert run.stdout == "no step_1\nno step_0\nno step_5\n" and "looked for step_2" not in run.stderr


def test_frees_inodes_too(elbowroom, mounts):
    disk = mounts.tmpfs("64m", inodes=5)
    run = keep(elbowroom, disk, "saves(range(1, 8))")
    assert run.returncode == 0 and names(disk) == models(4, 5, 6, 7), run


def test_deletes_nothing_in_vain(elbowroom, disk):
    run = keep(
        elbowroom, disk, "saves([1, 2, 3]); os.posix_fallocate(os.open('big', os.O_WRONLY | os.O_CREAT), 0, 1 << 30)"
    )
    assert run.returncode == 1 and names(disk) == ["big", *models(1, 2, 3)], run


def test_spills_first_and_deletes_only_once_that_is_full(elbowroom, mounts, disk):
    away = mounts.tmpfs("5m")
    run = keep(elbowroom, disk, "saves(range(1, 8))", 1, "--spill", away)
    assert run.returncode == 0 and names(disk) == models(3, 4, 5, 6, 7), run
    assert links(disk) == targets(away) == models(3, 4)
    actions = [record["action"] for record in elbowroom.journal().all("remedy")]
    assert actions[:5] == ["spill", "spill", "delete", "discard", "spill"]


def test_a_save_that_is_still_being_written_elsewhere_is_not_yet_whole(elbowroom, mounts):
    disk, away = mounts.tmpfs("7m"), mounts.tmpfs("3m")
    source = """
        save("model.1.pth", 1, 3_400_000); save("model.2.pth", 2, 3_400_000)
        with open("model.3.pth", "wb") as file:
            file.write(contents(3, 2_500_000)); file.flush()
            assert is_spilled("model.3.pth")
            save("other", 0, 3_400_000)
            save("more", 0, 3_400_000)
    """
    run = elbowroom("run", "--wait", "0", "--keep", "1", "--spill", away, *job(source), cwd=disk)
    assert run.returncode == 1 and is_whole(disk / "model.2.pth", 2, 3_400_000), run


def test_a_requeued_job_resumes_and_thins_its_earlier_saves(elbowroom, disk):
    assert keep(elbowroom, disk, "saves([1, 2, 3], 'step_{}/model.pt')", env={"SLURM_JOB_ID": 7}).returncode == 0
    source = "load('step_3/model.pt'); saves([4, 5], 'step_{}/model.pt')"
    run = keep(elbowroom, disk, source, env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1})
    assert run.returncode == 0 and names(disk) == ["step_3", "step_4", "step_5"], run


def test_a_requeued_job_spares_what_its_earlier_attempt_linked_to(elbowroom, disk, tmp_path):
    (far := tmp_path / "far/away").mkdir(parents=True)
    source = f"saves([1, 2, 3]); os.symlink(os.path.abspath('model.1.pth'), '{far}/link')"
    assert keep(elbowroom, disk, source, env={"SLURM_JOB_ID": 7}).returncode == 0
    run = keep(elbowroom, disk, "saves([4])", env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1})
    assert run.returncode == 0 and names(disk) == models(1, 3, 4), run


def test_a_requeued_job_remembers_going_back_but_not_resuming(elbowroom, disk):
    def attempt(number, source):
        return keep(elbowroom, disk, source, env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": number})

    assert attempt(0, "saves([1])").returncode == attempt(1, "load('model.1.pth'); saves([2])").returncode == 0
    run = attempt(2, "load('model.2.pth'); saves([3, 4]); load('model.3.pth')")
    assert run.returncode == 0 and names(disk) == models(2, 3, 4), run
    run = attempt(3, "saves([5])")
    assert run.returncode == 1 and "read them back" in run.stderr and is_whole(disk / "model.2.pth", 2), run
