"""Supervise forked server processes that share one listening socket.

uvicorn's own supervisor spawns its workers, which requires an app that can be imported by name.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from declaim.serving.metrics import forget_process

POLL_SECONDS = 0.2
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

type _ServerFunction = Callable[[Callable[[], object]], None]  # calls its argument once it handles SIGTERM


def run_workers(
    count: int, run_server: _ServerFunction, listener: socket.socket, on_ready: Callable[[], object]
) -> None:
    """Keep `count` processes running until SIGTERM or SIGINT, then let them finish their requests.

    Args:
        count: The number of processes.
        run_server: The main function of a process.
        listener: The socket that the processes share.
        on_ready: Called once the processes have been started.
    """
    stop_signals: list[int] = []
    previous_handlers = {
        number: signal.signal(number, lambda number, _: stop_signals.append(number)) for number in _STOP_SIGNALS
    }
    processes: list[BaseProcess] = []
    try:
        for _ in range(count):
            processes.append(_start_worker(run_server))
        on_ready()
        while not stop_signals:
            for index, process in enumerate(processes):
                if not process.is_alive():
                    message = "Worker %s exited with code %s, and is restarted."
                    logging.getLogger("declaim").error(message, process.pid, process.exitcode)
                    forget_process(process.pid)
                    processes[index] = _start_worker(run_server)
            time.sleep(POLL_SECONDS)
    finally:
        listener.close()
        for process in processes:
            process.terminate()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        for process in processes:
            process.join()


def _start_worker(run_server: _ServerFunction) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=_run_worker, args=(run_server, os.getpid()))
    # Blocked until the worker has replaced the inherited handlers, which would discard the signals.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    return process


def _run_worker(run_server: _ServerFunction, supervisor_id: int) -> None:
    threading.Thread(target=_stop_with_supervisor, args=(supervisor_id,), daemon=True).start()
    run_server(lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS))


def _stop_with_supervisor(supervisor_id: int) -> None:
    while os.getppid() == supervisor_id:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
