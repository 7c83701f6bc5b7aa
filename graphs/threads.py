"""Shares work that lets go of the GIL among threads."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Does the items in so many threads, the caller's among them, or in one for each core. Raises the first error.

    These are plain threads, because a ThreadPoolExecutor refuses work once the main thread has returned.
    """
    pending, errors = iter(list(items)), list[BaseException]()

    def work_on_pending() -> None:
        try:
            for item in pending:
                if not errors:
                    work(item)
        except BaseException as error:
            errors.append(error)

    others = [threading.Thread(target=work_on_pending) for _ in range(min(threads, os.cpu_count() or 1) - 1)]
    for thread in others:
        thread.start()
    work_on_pending()
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]
