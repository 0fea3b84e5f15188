"""The inference thread, which schedules the requests of all embedded models.

Requests with the same model and prompt prefix are decoded together. Others wait: one model already uses all cores,
and llama.cpp keeps grammar state in unsynchronized globals that models share.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from declaim.core.errors import ConfigurationError
from declaim.core.messages import JsonObject
from declaim.lm.local.embedding_engine import LlamaCppEmbeddingEngine
from declaim.lm.local.engine import LlamaCppEngine

type InferenceEvent = JsonObject | Exception | None
type _BatchKey = tuple[Path, int]


@dataclass(slots=True)
class LocalInferenceJob:
    """One request for the inference thread.

    Args:
        model_path: The GGUF file of the model.
        prefix_hash: Identifies the fixed prefix of the prompt.
        body: A Chat Completions request body.
        schema_json: The serialized JSON Schema that constrains the reply, if any.
        on_event: Receives each stream chunk, then an exception on failure or None on success.
        is_cancelled: Set by the submitter to skip or stop the job.
    """

    model_path: Path
    prefix_hash: int
    body: JsonObject
    schema_json: str | None
    on_event: Callable[[InferenceEvent], None]
    is_cancelled: bool = False


class _InferenceWorker:
    def __init__(self) -> None:
        self._queue: SimpleQueue[LocalInferenceJob] = SimpleQueue()
        self._engines: dict[str, LlamaCppEngine] = {}
        self._embedding_engines: dict[Path, LlamaCppEmbeddingEngine] = {}
        self._embedding_lock = threading.Lock()
        self._start_lock = threading.Lock()
        self._inference_lock = threading.Lock()
        self._running_count = 0
        self._job_finished = threading.Condition()
        self._shared_key: _BatchKey | None = None  # the model and the prefix that every slot of that model holds
        self._is_started = False
        self._is_closing = False
        self._was_started_before_fork = False

    def submit_job(self, job: LocalInferenceJob) -> None:
        self._ensure_started()
        self._queue.put(job)

    def embed_texts(self, model_path: Path, texts: list[str]) -> list[bytes]:
        """Embed `texts` on the calling thread. Embeddings use no grammar, so they need not wait for generation."""
        self._ensure_started()
        with self._embedding_lock:
            if model_path not in self._embedding_engines:
                self._embedding_engines[model_path] = LlamaCppEmbeddingEngine(model_path)
            return [self._embedding_engines[model_path].embed_text(text) for text in texts]

    def _ensure_started(self) -> None:
        if self._was_started_before_fork:
            raise ConfigurationError(
                "This process was forked after an embedded model was loaded, and llama.cpp is not fork-safe. "
                'Use multiprocessing.get_context("spawn"), use threads, or fork before the first call.'
            )
        with self._start_lock:
            if not self._is_started:
                self._is_started = True
                threading.Thread(target=self._process_queue, name="declaim-local", daemon=True).start()

    def _process_queue(self) -> None:
        # Groups are served in order of arrival, and a group accepts no job after its turn starts, so none starves.
        jobs_by_key: dict[_BatchKey, list[LocalInferenceJob]] = {}
        while True:
            self._drain_queue(jobs_by_key)
            key = next(iter(jobs_by_key))
            if key != self._shared_key:
                self._wait_for_running_count(0)
                self._drain_queue(jobs_by_key)
            jobs = jobs_by_key.pop(key)
            for job in jobs:
                with self._inference_lock:
                    self._start_job(job, key, is_batch=job is not jobs[-1])

    def _drain_queue(self, jobs_by_key: dict[_BatchKey, list[LocalInferenceJob]]) -> None:
        """Move the queued jobs to `jobs_by_key`. Blocks while both are empty."""
        while not jobs_by_key or not self._queue.empty():
            job = self._queue.get()
            jobs_by_key.setdefault((job.model_path, job.prefix_hash), []).append(job)

    def _wait_for_running_count(self, max_count: int) -> None:
        with self._job_finished:
            self._job_finished.wait_for(lambda: self._running_count <= max_count)

    def _start_job(self, job: LocalInferenceJob, key: _BatchKey, *, is_batch: bool) -> None:
        if self._should_stop(job):
            job.on_event(None)
            return
        try:
            engine = self._get_engine(job.model_path)
            if key != self._shared_key or not engine.can_fit_request(job.body):
                self._wait_for_running_count(0)
                self._shared_key = None
                engine.resize_slots(job.body, is_batch=is_batch)
                can_share = is_batch and engine.slot_count > 1
                if can_share and engine.share_prompt(job.body, job.schema_json, partial(self._should_stop, job)):
                    self._shared_key = key
            self._wait_for_running_count(engine.slot_count - 1)
            with self._job_finished:
                threading.Thread(target=self._run_job, args=(job, engine), name="declaim-local", daemon=True).start()
                self._running_count += 1
        except Exception as error:  # noqa: BLE001 - re-raised by the submitter
            job.on_event(error.with_traceback(None))

    def _should_stop(self, job: LocalInferenceJob) -> bool:
        return job.is_cancelled or self._is_closing

    def _run_job(self, job: LocalInferenceJob, engine: LlamaCppEngine) -> None:
        def handle_chunk(chunk: JsonObject) -> bool:
            job.on_event(chunk)
            return self._should_stop(job)

        try:
            if not self._should_stop(job):
                engine.stream_completion(job.body, job.schema_json, handle_chunk)
        except Exception as error:  # noqa: BLE001 - re-raised by the submitter
            job.on_event(error.with_traceback(None))  # its frames would keep the model loaded after `close_engines`
        else:
            job.on_event(None)
        finally:
            with self._job_finished:
                self._running_count -= 1
                self._job_finished.notify_all()

    def _get_engine(self, model_path: Path) -> LlamaCppEngine:
        real_path = os.path.realpath(model_path)
        if real_path not in self._engines:
            self._engines[real_path] = LlamaCppEngine(model_path)
        return self._engines[real_path]

    def _list_engines(self) -> list[LlamaCppEngine | LlamaCppEmbeddingEngine]:
        return [*self._engines.values(), *self._embedding_engines.values()]

    def close_engines(self) -> None:
        """Stop llama.cpp's threads before interpreter finalization, because they call back into Python."""
        if self._was_started_before_fork:
            return
        self._is_closing = True
        with self._inference_lock, self._embedding_lock:
            self._wait_for_running_count(0)
            for engine in self._list_engines():
                del engine.server

    def disable_after_fork(self) -> None:
        self._was_started_before_fork = self._is_started
        for engine in self._list_engines():
            # A server's destructor joins its threads, which do not exist in the child, so the engine is leaked.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        if not self._is_started:
            return
        # llama.cpp's static destructors also join threads. Exit handlers run in reverse order, so this one terminates
        # the child before they run, with the child's exit status and after Python's finalization.
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)


inference_worker = _InferenceWorker()
atexit.register(inference_worker.close_engines)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=inference_worker.disable_after_fork)
