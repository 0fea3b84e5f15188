"""The OUT.resume directory, which lets a repeated command reuse the replies of an earlier run."""

import glob
import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from declaim.cli.arguments import UsageError
from declaim.core.atomic_write import write_atomically
from declaim.core.errors import DataError
from declaim.core.optional_dependencies import require_extra
from declaim.tracing.reply_log import FILE_NAME, ReplyLog, RowReplyTracker

FORMAT_VERSION = 1
_HASH_BLOCK_BYTES = 2**20


class RunCheckpoint:
    """The stored replies and state of a `run --data --out` job.

    Replies are keyed by request, so a changed program, model or row never receives a stale reply, and a row's
    position in the file does not matter. New replies go to log 0. declaim 0.1.0 moved a failed row to a later log, its
    "round", and such a row continues there.

    Args:
        output_path: The --out file.
        data_path: The --data file.
        job_options: The JSON-serializable option values that identify the job.
        is_trial: Whether only some rows run. A trial never owns the output of a full run.
    """

    def __init__(self, output_path: Path, data_path: Path, job_options: Sequence[object], *, is_trial: bool) -> None:
        self.directory = output_path.parent / f"{output_path.name}.resume"
        self.embedding_directory = self.directory / "embeddings"
        self._output_path = output_path
        self._data_path = data_path
        self._state_path = self.directory / "run.json"
        self._lock_path = self.directory / "lock"
        # Only a hash is stored, because the options contain prompt text.
        self._job_hash = hashlib.sha256(json.dumps([str(data_path.resolve()), *job_options]).encode()).hexdigest()
        self._reply_logs: dict[int, ReplyLog] = {}
        self._round_by_row: dict[str, int] = {}
        self._output_hashes: list[str] = []
        self._is_trial = is_trial
        self._is_output_partial = False
        self._was_finished = False
        self._has_modified_rows = False
        self._data_fingerprint: tuple[int, str] | None = None  # size and hash
        if self._state_path.exists():
            self._load_state()

    def _load_state(self) -> None:
        try:
            state = json.loads(self._state_path.read_bytes())
            if state["version"] != FORMAT_VERSION:
                raise ValueError(f"unsupported version {state['version']!r}")
            self._round_by_row = state["rounds"]
            self._is_output_partial = state.get("partial", False)
            if fingerprint := state.get("finished"):
                data_size, data_hash = fingerprint
                self._was_finished = True
                self._has_modified_rows = _hash_file(self._data_path, data_size) != data_hash
            # A finished output may be replaced after rows were appended, but not for different data at the same path.
            if state["job"] == self._job_hash and not self._has_modified_rows:
                self._output_hashes = state["written"]
        except (ValueError, TypeError, KeyError) as error:
            message = f"{self._state_path} cannot be read ({error}). Delete {self.directory} to restart the run."
            raise DataError(message) from None

    def owns_output(self) -> bool:
        """Return whether --out is the unmodified output of an earlier run of this job."""
        if not self._output_hashes or not self._output_path.is_file():
            return False
        if self._is_trial and not self._is_output_partial:
            return False
        return _hash_file(self._output_path) in self._output_hashes

    def start_run(self, *, overwrite: bool) -> None:
        """Lock the directory, and discard a finished run's replies if --out was deleted or `overwrite` is set."""
        self._acquire_lock()
        target = self._output_path.resolve()
        # A killed run leaves its temporary output behind.
        for temporary_path in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"):
            temporary_path.unlink()
        data_size = self._data_path.stat().st_size
        self._data_fingerprint = (data_size, _hash_file(self._data_path, data_size))
        if not self._was_finished:
            return
        if not self._output_path.exists() or (overwrite and not self._has_modified_rows):
            self._round_by_row = {}
            shutil.rmtree(self.embedding_directory, ignore_errors=True)
            for reply_path in self._list_reply_files():
                reply_path.unlink()
        self._save_state(finished=False)

    def _acquire_lock(self) -> None:
        with require_extra("cli", "Running with --out"):
            import filelock
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self._lock = filelock.FileLock(self._lock_path, fallback_to_soft=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another run is writing {self._output_path}. Wait for it, or stop it first.") from None
        except OSError:
            pass  # Some network file systems have no locks; the run proceeds without one.

    def start_attempt(self, row_index: int, input_cells: Mapping[str, object]) -> RowReplyTracker:
        """Return the call interceptor that stores and serves the replies of one row."""
        round_number = self._get_round(row_index, input_cells) if self._round_by_row else 0
        if round_number not in self._reply_logs:
            self._reply_logs[round_number] = ReplyLog(self.directory / str(round_number), tools=True)
        return RowReplyTracker(self._reply_logs[round_number])

    def _get_round(self, row_index: int, input_cells: Mapping[str, object]) -> int:
        """Return the row's round, and key it by the row's content if it is still keyed by index."""
        content_key = hashlib.sha256(json.dumps(input_cells, sort_keys=True).encode()).hexdigest()
        if str(row_index) in self._round_by_row:
            self._round_by_row[content_key] = self._round_by_row.pop(str(row_index))
        return self._round_by_row.get(content_key, 0)

    @property
    def reused_reply_count(self) -> int:
        return sum(reply_log.served_count for reply_log in self._reply_logs.values())

    def record_output(self, temporary_path: Path) -> None:
        """Store the hash of a complete output before it replaces --out.

        The previous hash is kept, so that --out is recognized if the process is killed before the replacement.
        """
        self._output_hashes = [*self._output_hashes[-1:], _hash_file(temporary_path)]
        self._is_output_partial = self._is_trial
        self._save_state(finished=False)

    def mark_finished(self) -> None:
        """Record that --out has been written and no row failed. A trial's replies are kept for the full run."""
        self._save_state(finished=not self._is_trial)

    def _save_state(self, *, finished: bool) -> None:
        state = {
            "version": FORMAT_VERSION,
            "job": self._job_hash,
            "written": self._output_hashes,
            "partial": self._is_output_partial,
            "rounds": self._round_by_row,
            "finished": self._data_fingerprint if finished else None,
        }
        write_atomically(self._state_path, json.dumps(state).encode())

    def _list_reply_files(self) -> list[Path]:
        return list(self.directory.glob(f"[0-9]*/{FILE_NAME}"))

    def close(self) -> None:
        """Release the lock, and remove the empty files and directories that a run creates."""
        for reply_log in self._reply_logs.values():
            reply_log.close()
        for reply_path in self._list_reply_files():
            if not reply_path.stat().st_size:
                reply_path.unlink()
                with suppress(OSError):
                    reply_path.parent.rmdir()
        self._lock.release()
        with suppress(OSError):
            self._lock_path.unlink(missing_ok=True)
            self.directory.rmdir()


def _hash_file(path: Path, size: int | None = None) -> str:
    """Return the SHA-256 of the file, or of its first `size` bytes."""
    if size is None:
        size = path.stat().st_size
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(_HASH_BLOCK_BYTES, size - file.tell())):
            digest.update(block)
    return digest.hexdigest()
