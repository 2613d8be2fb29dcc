"""A bounded parallel map for functions that release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

MAX_PENDING_ITEMS = 4  # bounds the memory that waiting items take


def count_usable_cores() -> int:
    """Returns the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yields like `map`, with at most `MAX_PENDING_ITEMS` items in progress. One item starts no thread."""
    iterator = iter(items)
    if len(first_items := list(islice(iterator, 2))) < 2:
        yield from map(function, first_items)
        return
    with ThreadPoolExecutor(min(count_usable_cores(), MAX_PENDING_ITEMS)) as pool:
        # The pool takes one more item before it yields a result.
        yield from pool.map(function, chain(first_items, iterator), buffersize=MAX_PENDING_ITEMS - 1)
