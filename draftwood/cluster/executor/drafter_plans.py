"""The drafter is not woken for steps in which it has no part. What they changed is folded into its next plan."""

from msgspec.structs import replace

from draftwood.core.messages.step import Admission, Row, StepPlan


class DrafterPlanBuilder:
    def __init__(self) -> None:
        self._released: list[tuple[int, int]] = []
        self._admissions: dict[int, Admission] = {}
        self._pages: dict[int, tuple[int, list[int]]] = {}  # By slot: an index in its table, and the pages from there.
        self._blank_pages: set[int] = set()

    def skip(self, plan: StepPlan) -> None:
        for slot, length in plan.released:
            self._pages.pop(slot, None)
            if not self._admissions.pop(slot, None):
                self._released.append((slot, length))
        self._admissions |= {new.slot: new for new in plan.admissions}
        self._blank_pages.update(plan.blank_pages)
        for row in plan.rows:
            if row.pages:
                first, pages = self._pages.get(row.slot, (row.first_page, []))
                first = min(first, row.first_page)
                pages[row.first_page - first :] = row.pages
                self._pages[row.slot] = first, pages

    def build(self, plan: StepPlan) -> StepPlan:
        """The same plan, if nothing was skipped."""
        if not (self._released or self._admissions or self._pages or self._blank_pages):
            return plan
        self.skip(plan)
        admissions, released, blank_pages = (*self._admissions.values(),), (*self._released,), (*self._blank_pages,)
        self._admissions, self._released, self._blank_pages = {}, [], set()
        rows = tuple(map(self._folded, plan.rows))
        return replace(plan, rows=rows, admissions=admissions, released=released, blank_pages=blank_pages)

    def _folded(self, row: Row) -> Row:
        first, pages = self._pages.pop(row.slot, (0, []))
        return replace(row, first_page=first, pages=tuple(pages))
