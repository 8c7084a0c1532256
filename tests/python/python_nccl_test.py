"""`rankwire.nccl` with the real NCCL and no device, and then with the doubles of tests/doubles."""

import os
import signal
from pathlib import Path

import pytest
from support.command import binary, process_state, wait_until


@pytest.fixture
def real_nccl(monkeypatch):
    folder = Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "lib")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return folder / "libnccl.so.2"


@pytest.fixture
def doubles(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", binary("tests/doubles"))
    return Path(binary("tests/doubles"))


@pytest.fixture
def packaged_nccl(real_nccl, tmp_path, monkeypatch):
    """Lays the real library out as pip's nvidia-nccl packages do."""
    folder = tmp_path / "site/nvidia/nccl/lib"
    folder.mkdir(parents=True)
    (folder / real_nccl.name).symlink_to(real_nccl)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return real_nccl


def test_every_member_gets_the_same_new_ids_from_the_real_nccl(run, real_nccl):
    run("rings.real_ids", 3)


def test_other_vendors_ids_are_shared_and_bad_rings_refused(run):
    run("rings.other_ids", 2)


def test_the_packaged_nccl_wins_over_the_library_path(run, packaged_nccl, doubles):
    run("rings.only_nccl", 1, packaged_nccl)


def test_an_nccl_that_is_loaded_wins_over_the_packaged_one(run, packaged_nccl, doubles):
    loaded = doubles / "no_revoke/libnccl.so.2"
    run("rings.only_nccl", 1, loaded, loaded)


def test_an_nccl_that_does_not_load_or_lacks_functions_is_a_config_error(run, doubles, tmp_path):
    library = tmp_path / "libnccl.so.2"
    library.write_text("not a library")
    run("rings.no_nccl", 1, "there is no NCCL library", LD_LIBRARY_PATH=str(tmp_path))
    library.write_bytes((doubles / "libcuda.so.1").read_bytes())
    run("rings.no_nccl", 1, "use NCCL 2.27 or later", LD_LIBRARY_PATH=str(tmp_path))


def test_a_missing_driver_or_device_is_a_config_error(run, real_nccl):
    run("rings.no_gpu", 1, "there is no CUDA (driver|device)")


def test_a_driver_with_no_device_is_a_config_error(run, doubles):
    run("rings.no_gpu", 1, "there is no CUDA device", CUDA_DOUBLE_DEVICES="0")


def test_a_communicator_all_reduces_on_the_chosen_device(run, doubles):
    run("communicators.sums", 3)


@pytest.mark.parametrize("folder", [".", "no_revoke"])
def test_a_kill_frees_a_blocked_wait_and_the_survivors_renew(run, doubles, folder):
    run("communicators.kill", 3, killed=[1], LD_LIBRARY_PATH=f"{doubles / folder}:{doubles}")


def test_a_timeout_breaks_the_ring_for_all_until_it_is_renewed(run, doubles):
    run("communicators.timeout", 2)


def test_ctrl_c_ends_the_waits_of_rings(start, doubles):
    waiter, idle = start("communicators.waits", 2)
    for wait in ["unique_ids", "Communicator", "comm.wait", "comm.renew"]:
        waiter.await_line(f"blocking in {wait}")
        wait_until(lambda: process_state(waiter.process.pid) == "S")
        waiter.process.send_signal(signal.SIGINT)
        waiter.await_line(f"interrupted in {wait}")
    assert "scenario complete" in waiter.finish()
    assert "scenario complete" in idle.finish()


def test_close_ends_the_wait_of_another_thread(run, doubles):
    run("communicators.close_while_waiting", 2)


def test_a_lent_handle_outlives_close(run, doubles):
    run("communicators.close_while_lent", 1)


@pytest.mark.parametrize("how", ["shutdown", "leave", "exit"])
def test_the_end_of_a_worker_frees_its_communicators(start, doubles, how):
    (worker,) = start("communicators.left_open", 1, how)
    assert "2 made, 2 freed" in worker.finish()


def test_an_exit_ends_a_daemon_threads_wait_and_frees_the_communicator(start, doubles):
    survivor, quitter = start("communicators.exit_while_waiting", 2)
    assert "1 made, 1 freed" in quitter.finish()
    assert "scenario complete" in survivor.finish()


def test_a_forked_child_cannot_use_or_harm_a_communicator(run, doubles):
    run("communicators.fork", 1)


def test_device_memory_is_staged_in_stream_order_onto_the_receivers_device(run, doubles):
    run("staging.round_trip", 2)


def test_a_storage_arrives_past_busy_streams_with_no_context_on_another_device(run, doubles):
    run("staging.storage_beside_collectives", 1)


def test_a_receiver_with_no_gpu_says_to_send_cpu_tensors(run, doubles):
    run("staging.no_gpu", 2)


@pytest.mark.parametrize(
    ("variable", "file", "address"),
    [(None, "", "127.0.0.1"), ("=absent", "", ""), (None, "NCCL_SOCKET_IFNAME==absent", "")],
    ids=["ours", "the users variable", "the users file"],
)
def test_the_real_nccl_is_told_of_a_named_interface_unless_the_user_has(
    run, real_nccl, monkeypatch, tmp_path, variable, file, address
):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    if variable:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", variable)
    (tmp_path / "nccl.conf").write_text(f"# A comment.\n{file}\n")
    run("rings.named_interface", 1, address, NCCL_CONF_FILE=str(tmp_path / "nccl.conf"))
