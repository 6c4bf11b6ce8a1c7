"""The whole rescue, from the hooks to the notices, on a stand-in for the card."""

import pytest


def said(job):
    return " ".join(job.stderr.replace("elbowroom:", "").split())


def test_a_spike_is_rescued_and_what_survives_it_comes_back(either_allocator, elbowroom):
    job = either_allocator.run("""
        optimizer = warmed_up(1000, 2000)
        held = Tensor(3600)
        survivor = Tensor(600, 7)
        assert 200 <= survivor.host_mib() <= 500 and torch.cuda.mem_get_info()[0] >= 256 << 20
        del held
        optimizer.step()
        assert survivor.host_mib() == 0 and set(survivor.marks()) == {7}
        assert step(optimizer, 1000, 2000) == 0
    """)
    assert "GPU 0 is full after step 6." in said(job) and "the results stay the same" in said(job)
    assert "back at full speed" in said(job) and "of host RAM stood in for GPU 0" in said(job)
    assert elbowroom.journal().last("gpu_job")["host_bytes"] == 0


def test_another_thread_loses_no_write_while_its_tensor_moves(card):
    card.run("""
        from concurrent.futures import ThreadPoolExecutor
        from ctypes import byref, c_int, c_void_p

        optimizer, stop = warmed_up(4000), c_int(0)
        held, total = Tensor(4000), Tensor(100)
        adding = ThreadPoolExecutor().submit(torch.cuda.calls.keep_adding, c_void_p(total.data_ptr()), byref(stop))
        while not total.marks()[0]:
            time.sleep(0.001)
        del held
        while total.host_mib():
            optimizer.step()
        stop.value = 1
        assert adding.result() == total.marks()[0]
    """)


def test_a_job_that_copes_by_freeing_its_cache_is_left_alone(either_allocator):
    job = either_allocator.run("""
        optimizer = warmed_up(3000)
        for mib in (3200, 3400, 3000, 4000, 3200):
            assert step(optimizer, mib) == 0
    """)
    assert job.stderr == ""


def test_a_lasting_shortage_puts_optimizer_state_on_the_host_until_it_ends(either_allocator):
    job = either_allocator.run("""
        state = [Tensor(100, number) for number in range(12)]
        optimizer = warmed_up(*[200] * 12, state=state)
        torch.cuda.empty_cache()
        neighbour(600)
        hot = [step(optimizer, *[200] * 12) for _ in range(20)]
        assert hot[0] and not any(hot[5:]), hot
        assert 400 <= sum(tensor.host_mib() for tensor in state) <= 600
        time.sleep(0.5)
        step(optimizer, *[200] * 12)
        neighbour(0)
        assert not any(step(optimizer, *[200] * 12) for _ in range(32))
        assert not any(tensor.host_mib() for tensor in state)
        assert [set(tensor.marks()) for tensor in state] == [{number} for number in range(12)]
    """)
    assert "stays in host RAM until there is room again" in said(job) and "back at full speed" in said(job)


def test_a_leak_goes_to_the_host_and_the_steps_stay_on_the_card(either_allocator):
    either_allocator.run("""
        optimizer, kept, hot = warmed_up(1000, 2000, state=[Tensor(100) for _ in range(8)]), [], []
        for number in range(40):
            hot.append(step(optimizer, 1000, 2000))
            kept.append(Tensor(60, number))
        assert any(hot) and not any(hot[20:]), hot
        assert all(tensor.host_mib() == 60 for tensor in kept[15:-3])
        assert [set(tensor.marks()) for tensor in kept] == [{number} for number in range(40)]
    """)


def test_an_inference_loop_is_rescued_and_returns(card):
    card.run("""
        def is_attached():
            return "libelbowroom-gpu" in open("/proc/self/maps").read()

        while not is_attached():
            step(None, 2000, seconds=0.02)
        time.sleep(0.1)
        assert step(None, 2000, 1400, 800)
        while step(None, 800, seconds=0.02):
            pass
    """)


def test_pinned_memory_serves_where_the_driver_maps_no_host_ram(card):
    card.set(lacks_host_numa=True)
    card.run("""
        optimizer = warmed_up(3000)
        assert step(optimizer, 3000, 1200) == 1200
        assert step(optimizer, 1200) == 0
    """)


def test_code_that_expects_the_error_gets_it(either_allocator, tmp_path):
    (tmp_path / "accelerate" / "utils").mkdir(parents=True)
    (tmp_path / "accelerate/__init__.py").touch()
    (tmp_path / "accelerate/utils/memory.py").write_text("def find_executable_batch_size(function): return function")
    job = either_allocator.run("""
        from accelerate.utils.memory import find_executable_batch_size

        optimizer, graph = warmed_up(3000), torch.cuda.CUDAGraph()
        assert fails(find_executable_batch_size(step), optimizer, 4200)
        graph.capture_begin()
        assert fails(Tensor, 4200)
        graph.capture_end()
        assert not torch.convolve(4200)
        assert step(optimizer, 4200)
        assert torch.convolve(4200), "a job that would have died gets the plan of a roomy run"
    """)
    assert "cuDNN had already chosen leaner algorithms" in said(job) and "results stay" not in said(job)


def test_a_search_for_the_batch_size_is_never_steady(card):
    card.run("""
        optimizer = torch.optim.Optimizer()
        for mib in (100, 200, 400, 800, 1600, 3200):
            for _ in range(3):
                step(optimizer, mib)
        assert fails(step, optimizer, 6400)
    """)


@pytest.mark.parametrize("flags", [("--gpu-overflow", "off"), ("--observe",)])
def test_switched_off_it_loads_nothing(card, flags):
    source = """
        assert fails(step, warmed_up(3000), 4200)
        assert "libelbowroom-gpu" not in open("/proc/self/maps").read()
    """
    card.run(source, *flags)


def test_the_cap_is_for_all_ranks_together(card):
    source = """
        import subprocess, sys

        optimizer = warmed_up(100)
        if not sys.argv[1:]:
            torch.cuda.empty_cache()
            neighbour(3500)
            held = Tensor(840)
            assert 590 <= held.host_mib() <= 600
            subprocess.run([*sys.orig_argv, "second"], check=True)
        else:
            assert fails(Tensor, 600) and Tensor(400).host_mib() == 400
    """
    card.run(source, "--gpu-overflow", "1100M")


def test_by_default_it_stays_within_the_memory_limit(card, memory_cap):
    source = """
        optimizer = warmed_up(3000)
        assert fails(step, optimizer, 4400) and step(optimizer, 3000, 1020)
    """
    card.run(source, prefix=memory_cap("500m").prefix)


def test_a_job_that_stays_slow_gets_its_error(card, elbowroom):
    source = """
        optimizer = warmed_up(3000, seconds=0.001)
        for _ in range(200):
            step(optimizer, 4200, seconds=0.1)
    """
    job = card.run(source, "--wait", "0.3", status=1)
    assert "so the job now gets its out-of-memory error" in said(job)
    assert elbowroom.journal().last("gpu_error")["refusal"] == "too-slow"


def test_guard_rescues_too(card, elbowroom):
    source = """
        import elbowroom

        with elbowroom.guard(gpu_overflow="1G"):
            optimizer = warmed_up(3000)
            assert step(optimizer, 4200) and fails(step, optimizer, 5200)
    """
    job = elbowroom.spawn(card.command(source), env=card.env).wait()
    assert job.returncode == 0, job
