"""`rankwire doctor` on the real NCCL, and on doubles of it and of the driver."""

import os
import re
import sys
from pathlib import Path

import pytest
from support.command import (
    binary,
)


def test_each_gpu_is_listed(doctor):
    report = doctor(CUDA_DOUBLE_DEVICES=3, LOCAL_RANK=3, RANK=0, WORLD_SIZE=4)
    report.expect("ok", "cuda", r"the driver is for CUDA 1\d\.\d$")
    assert re.findall(r"GPU (\d): \w.*, \d+\.\d GiB", report.text) == ["0", "1", "2"]
    report.expect("warning", "cuda", "local rank 3 has no GPU")


def test_no_gpu_is_a_note(doctor):
    report = doctor(CUDA_DOUBLE_DEVICES=0)
    assert report.expect("note", "cuda", "no CUDA device.*nvidia-smi").problems == 0


def test_a_broken_driver_is_a_problem(doctor, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("cut short")
    doctor(LD_LIBRARY_PATH=tmp_path).expect("problem", "cuda", "too short.*install NVIDIA's driver")


@pytest.mark.parametrize(("devices", "severity"), [(1, "problem"), (0, "note")])
def test_only_a_gpu_needs_nccl(doctor, tmp_path, devices, severity):
    (tmp_path / "libcuda.so.1").symlink_to(binary("tests/doubles/libcuda.so.1"))
    (tmp_path / "libnccl.so.2").touch()
    report = doctor(LD_LIBRARY_PATH=tmp_path, CUDA_DOUBLE_DEVICES=devices)
    report.expect(severity, "nccl", "no NCCL library.*install NCCL")


def test_a_library_that_crashes_is_a_finding(doctor, tmp_path):
    # The loader maps a file that was cut short, and gets SIGBUS.
    whole = Path(binary("tests/doubles/libcuda.so.1")).read_bytes()
    (tmp_path / "libcuda.so.1").write_bytes(whole[:4096])
    unhandled = "handle_sigbus=0:handle_segv=0"
    report = doctor(LD_LIBRARY_PATH=tmp_path, ASAN_OPTIONS=unhandled, TSAN_OPTIONS=unhandled)
    report.expect("problem", "cuda", "the check crashed.*nvidia-smi").expect(r"\w+", "nccl", "")


def test_an_nccl_that_is_too_old_for_communicators(doctor):
    report = doctor(NCCL_DOUBLE_VERSION=22606)
    report.expect("problem", "nccl", r"NCCL 2\.26\.6 in .*: use NCCL 2\.27 or later")


def test_an_nccl_that_cannot_revoke(doctor):
    folders = ":".join(binary(f"tests/{name}") for name in ("doubles/no_revoke", "doubles"))
    report = doctor(LD_LIBRARY_PATH=folders)
    report.expect("ok", "nccl", r"2\.27\.\d+ in .*no_revoke/libnccl.so.2, without ncclCommRevoke")


@pytest.fixture
def real_nccl(tmp_path):
    """A folder with only the real library, where pip would put it."""
    folder = tmp_path / "nvidia/nccl/lib"
    folder.mkdir(parents=True)
    library = Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "lib/libnccl.so.2")
    (folder / library.name).symlink_to(library)
    return folder


def test_the_real_nccl(doctor, real_nccl):
    header = Path(os.environ["RANKWIRE_TEST_GPU_DEPS"], "include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    report = doctor(LD_LIBRARY_PATH=real_nccl)
    report.expect("ok", "nccl", f"{version} in {real_nccl}/libnccl.so.2, with ncclCommRevoke")


def test_python_reports_the_nccl_that_python_programs_get(doctor, real_nccl, tmp_path):
    # As a script it needs no import of the extension, which a sanitized build could not load.
    command = [sys.executable, "-P", binary("python/rankwire/__main__.py")]
    doctor(command=command, PYTHONPATH=tmp_path).expect("ok", "nccl", f"in {real_nccl}/")
    doctor(command=command).expect("ok", "nccl", "in .*tests/doubles/")


@pytest.mark.slow
def test_a_library_that_hangs_is_a_finding(doctor, tmp_path):
    os.mkfifo(tmp_path / "libnccl.so.2")
    doctor(LD_LIBRARY_PATH=tmp_path).expect("problem", "nccl", "did not end within 10 s")
