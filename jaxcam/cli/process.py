"""Process-wide settings, which the command applies and the library must not."""

import ctypes
import gc
import os
import platform
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

_CACHE_WARNING = r"Error (reading|writing) persistent compilation cache(?: entry for '([\w-]+)')?"
_MAX_CORES_FOR_ONE_ARENA = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def enable_compilation_cache() -> None:
    """Enables JAX's persistent cache, unless the environment already configures it."""
    from platformdirs import user_cache_path

    default_directory = str(user_cache_path("jaxcam") / "xla")
    directory = Path(os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", default_directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *location: Any) -> None:  # noqa: ANN401
        """Suppresses cache warnings: an unusable cache costs compile time only."""
        match = re.match(_CACHE_WARNING, str(message))
        if not match:
            show_warning(message, *location)
        elif match[1] == "reading" and match[2]:
            # JAX never overwrites an entry, so a corrupt one would be recompiled in every run.
            with suppress(OSError):
                for entry in directory.glob(f"{match[2]}-*-cache"):
                    entry.unlink()

    warnings.filterwarnings("always", _CACHE_WARNING)
    warnings.showwarning = handle_warning  # pyrefly: ignore


def configure_for_throughput() -> None:
    # The matrices are small, and idle BLAS threads spin on cores that the codecs need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A codec thread holds the GIL only briefly, and should not wait the default 5 ms for it.
    sys.setswitchinterval(5e-4)
    # Importing and tracing create many long-lived objects, which the collector would rescan.
    gc.set_threshold(200_000)
    _configure_allocator()


def _configure_allocator() -> None:
    """Stops glibc from remapping a program's scratch memory on each call, 25% of its time.

    Only the main arena can retain such blocks, and on many cores threads would contend for it.
    """
    if platform.libc_ver()[0] == "glibc" and (os.cpu_count() or 1) <= _MAX_CORES_FOR_ONE_ARENA:
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)
