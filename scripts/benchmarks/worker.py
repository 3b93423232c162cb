"""A process to run tasks in, so that a crash, a hang or a poisoned CUDA context costs only one step."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .timing import Announce, describe

START_LIMIT = 180  # seconds until a task's first step, for imports from a cold disk

Task = Callable[[Announce], Any]  # picklable; it announces each step by name as it begins it


class Lost(Exception):
    """The task ended its process in `step`, which is None if it announced none."""

    def __init__(self, step: str | None, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.step, self.timed_out = step, timed_out


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    with suppress(EOFError):
        while task := pipe.recv():
            try:
                pipe.send(("result", task(lambda step: pipe.send(("step", step)))))
            except Exception as error:
                traceback.print_exc()
                pipe.send(("error", describe(error)))


class Worker:
    """The process starts with the first task, and again after one that was lost."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: Any = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._environment))
        self._process.start()
        theirs.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None

    def call(self, task: Task, limit: float) -> Any:
        """The task's result. Raises `Lost` if it raises, dies, or spends `limit` seconds on a step."""
        if not self._process:
            self._start()
        step = None
        try:
            self._pipe.send(task)
            while self._pipe.poll(START_LIMIT if step is None else limit):
                match self._pipe.recv():
                    case "step", name:
                        step = name
                    case "result", result:
                        return result
                    case "error", reason:
                        raise Lost(step, reason)
            raise Lost(step, f"no result within the limit of {limit:g} s", timed_out=True)
        except (EOFError, ConnectionError):
            self.close()
            raise Lost(step, "its process died") from None
        except BaseException:
            self.close()
            raise
