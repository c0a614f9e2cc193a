"""Linux's counters and page cache."""

import ctypes
import os
import signal
from pathlib import Path


def _read_field(path: str, name: str) -> str:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def _read_byte_count(path: str, name: str) -> int:
    return int(_read_field(path, name).removesuffix("kB")) * 1024


def get_processor_name() -> str:
    return _read_field("/proc/cpuinfo", "model name")


def get_total_memory() -> int:
    return _read_byte_count("/proc/meminfo", "MemTotal")


def get_available_memory() -> int:
    return _read_byte_count("/proc/meminfo", "MemAvailable")


def get_peak_memory() -> int:
    return _read_byte_count("/proc/self/status", "VmHWM")


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def get_disk_bytes() -> tuple[int, int]:
    """Returns the bytes that all threads of this process have read from and written to disk."""
    return int(_read_field("/proc/self/io", "read_bytes")), int(
        _read_field("/proc/self/io", "write_bytes")
    )


def exit_with_parent() -> None:
    """Makes this process exit with its parent, and be the OOM killer's first choice."""
    Path("/proc/self/oom_score_adj").write_text("1000")
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


def list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def make_durable(directory: Path) -> None:
    for path in [*directory.rglob("*"), directory, directory.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def drop_from_page_cache(directory: Path) -> None:
    """Only clean pages are evicted, so the files must have been synced."""
    for path in list_files(directory):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
