"""The cache's pages: who holds them, and a radix tree over the full ones so that prefixes are shared."""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from draftwood.core.config import PAGE_SIZE

# A parent page, and the tokens of its child. Each scope is the root of a tree, so no caller can probe another's texts.
_Edge = tuple[int | bytes, tuple[int, ...]]


class Match:
    """The pages of a text's longest known prefix. A waiting request keeps it, so that no step searches it all."""

    def __init__(self) -> None:
        self.pages: list[int] = []
        self.time = 0  # Of the search. A page that has entered the tree since then holds another text.


class PagePool:
    """A page is held, cached (in the tree and held by nobody), or blank.

    Whoever holds a page of the tree holds its ancestors too, and lets go of them last. So the cached page that has
    been idle longest is always a leaf, and eviction needs no search.
    """

    def __init__(self, total: int, share_prefixes: bool) -> None:
        self.total = total
        self.on_evict: Callable[[int], None] = lambda _: None
        self.shares_prefixes = share_prefixes
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._blank: list[int] = []
        self._never_used = 0  # Pages from here on have taken no memory yet, so used blank ones go first.
        self._children: dict[_Edge, int] = {}
        self._edges: dict[int, tuple[_Edge, int]] = {}  # With the time at which the page entered the tree.
        self._clock = itertools.count(1)

    @property
    def free(self) -> int:
        """Pages that could be handed out, cached ones included."""
        return self.total - len(self._holders)

    @property
    def touched(self) -> int:
        """Pages that were ever used. On a CPU the others take no memory."""
        return self._never_used

    def allocate(self, count: int, after: Sequence[int] = ()) -> list[int]:
        """`after` has the pages that these are to follow."""
        assert count <= self.free
        pages = []
        for _ in range(count):
            if self._blank:
                page = self._blank.pop()
            elif self._never_used < self.total:
                page, self._never_used = self._never_used, self._never_used + 1
            else:
                page = self._evict()
            self._holders[page] = 1
            pages.append(page)
        return pages

    def flush(self) -> int:
        """Blank the cached pages, and return how many there were."""
        count = len(self._cached)
        while self._cached:
            self._blank.append(self._evict())
        return count

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._children[self._edges.pop(page)[0]]
        self.on_evict(page)
        return page

    def match(self, found: Match, tokens: Sequence[int], most: int, scope: bytes) -> None:
        """Brings a match up to date, within the first `most` tokens."""
        pages = found.pages
        while pages and not (pages[-1] in self._edges and self._edges[pages[-1]][1] < found.time):
            pages.pop()
        for index in range(len(pages), most // PAGE_SIZE):
            if (page := self._children.get(_edge(pages, tokens, index, scope))) is None:
                break
            pages.append(page)
        found.time = next(self._clock)

    def idle(self, prefix: Sequence[int]) -> int:
        """How many of its pages would stop being free once held. They are its last."""
        return len(prefix) - bisect.bisect(prefix, False, key=self._cached.__contains__)

    def freed_by(self, pages: Iterable[int]) -> int:
        """How many would be free once these holds are released."""
        return sum(count == self._holders[page] for page, count in Counter(pages).items())

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
            self._cached.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._edges:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, pages: Sequence[int], tokens: Sequence[int], index: int, scope: bytes) -> int:
        """Put a request's newly full page in the tree. If a twin is there already, the request holds that as well."""
        if not self.shares_prefixes:
            return pages[index]
        edge = _edge(pages, tokens, index, scope)
        page = self._children.setdefault(edge, pages[index])
        if page == pages[index]:
            self._edges[page] = edge, next(self._clock)
        else:
            self.hold([page])
        return page


def _edge(pages: Sequence[int], tokens: Sequence[int], index: int, scope: bytes) -> _Edge:
    return pages[index - 1] if index else scope, tuple(tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
