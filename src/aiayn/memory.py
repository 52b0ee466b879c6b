"""Giving freed memory back to the system."""

import ctypes
import platform


def give_back() -> None:
    """glibc keeps what each thread frees for that thread alone, which after a few large arrays comes to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
