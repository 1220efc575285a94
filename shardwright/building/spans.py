"""Cuts and joins the items that are blocks of a known number of examples."""

import itertools
from collections.abc import Iterable, Iterator

from shardwright.sources.base import Item


def divided(item: Item, parts: int) -> Iterator[Item]:
    parts = min(parts, item.count)
    bounds = [item.count * number // parts for number in range(parts + 1)]
    return (_part(item, start, stop) for start, stop in itertools.pairwise(bounds))


def first(items: Iterable[Item], count: int) -> Iterator[Item]:
    """The items that hold the first `count` examples."""
    for item in items:
        if count <= 0:
            return
        yield item if item.count <= count else _part(item, 0, count)
        count -= item.count


def joined(items: Iterable[Item]) -> list[Item]:
    """Makes one item of neighbouring parts of a block, so that it is read once."""
    found: list[Item] = []
    for item in items:
        last = found[-1] if found else item
        if item.span and last.span and last.span[1] == item.span[0] and last[:5] == item[:5]:
            size = (last.size or 0) + (item.size or 0)
            found[-1] = last._replace(span=(last.span[0], item.span[1]), size=size)
        else:
            found.append(item)
    return found


def _part(item: Item, start: int, stop: int) -> Item:
    origin = item.span[0] if item.span else 0
    size = item.size and item.size * stop // item.count - item.size * start // item.count
    return item._replace(span=(origin + start, origin + stop), size=size)
