"""Exclusive use of a workdir without file locks, which buckets do not support.

The owner rewrites `owner.json` as a heartbeat. Another run acquires the lease if the owner's
process on the same host has exited, or if the heartbeat from another host has stopped.
"""

import json
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

import psutil
from etils import epath

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import replace_file

_HEARTBEAT_INTERVAL_S = 3.0
_MAX_MISSED_HEARTBEATS = 5
_POLLS_PER_HEARTBEAT = 3
# Long enough for the write of a run that started at the same time to become visible.
_RACE_WINDOW_S = 0.3


class Lease:
    """A context manager that owns `workdir`, or raises if another run does."""

    def __init__(self, workdir: epath.Path) -> None:
        self._path = workdir / "owner.json"
        process = psutil.Process()
        self._identity = {
            "host": socket.gethostname(),
            "pid": process.pid,
            "started": process.create_time(),
            "token": secrets.token_hex(8),
        }
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)

    def __enter__(self) -> Self:
        if (owner := self._read_owner()) and self._is_alive(owner):
            raise self._make_conflict_error(owner)
        self._write_heartbeat()
        time.sleep(_RACE_WINDOW_S)
        self.check_ownership()
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(JaxcamError, OSError):
            self.check_ownership()
            self._path.unlink()

    def check_ownership(self) -> None:
        """Raises if another run has acquired the lease, such as while this one was suspended."""
        if (owner := self._read_owner()) and owner["token"] != self._identity["token"]:
            raise self._make_conflict_error(owner)

    def _read_owner(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            # A power failure can leave the file empty.
            return None

    def _is_alive(self, owner: dict[str, Any]) -> bool:
        if owner["host"] == self._identity["host"]:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(owner["pid"])
                # The start time detects a reused process ID.
                is_same_process = abs(process.create_time() - owner["started"]) < 2
                return is_same_process and process.status() != psutil.STATUS_ZOMBIE
            return False
        # Clocks differ between hosts, so poll for a change instead of comparing timestamps.
        for _ in range(_POLLS_PER_HEARTBEAT * _MAX_MISSED_HEARTBEATS):
            time.sleep(_HEARTBEAT_INTERVAL_S / _POLLS_PER_HEARTBEAT)
            if (current_owner := self._read_owner()) != owner:
                return current_owner is not None
        return False

    def _write_heartbeat(self) -> None:
        replace_file(self._path, json.dumps(self._identity | {"beat": time.time()}).encode())

    def _run_heartbeat(self) -> None:
        while not self._released.wait(_HEARTBEAT_INTERVAL_S):
            # The training loop repeats this check before each save, and raises there.
            with suppress(JaxcamError, OSError):
                self.check_ownership()
                self._write_heartbeat()

    def _make_conflict_error(self, owner: dict[str, Any]) -> JaxcamError:
        process = f"process {owner['pid']} on {owner['host']}"
        return JaxcamError(f"another run is using {self._path.parent} ({process})")
