import threading

import pytest

from tasks.threads import MAX_PENDING_ITEMS, map_in_threads


def test_map_in_threads_keeps_order_and_bounds_prefetch():
    consumed = []

    def generate_items():
        for number in range(50):
            consumed.append(number)
            yield number

    for number, square in enumerate(map_in_threads(lambda value: value * value, generate_items())):
        assert square == number * number and len(consumed) <= number + MAX_PENDING_ITEMS
    assert len(consumed) == 50


def test_map_in_threads_runs_single_item_inline():
    assert list(map_in_threads(lambda _: threading.get_ident(), [0])) == [threading.get_ident()]


def test_map_in_threads_propagates_error():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda value: 1 / value, [2, 1, 0, 3]))
