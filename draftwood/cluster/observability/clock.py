"""Where one request's time goes."""

import time
from dataclasses import dataclass

from draftwood.core.requests.outputs import Timings


@dataclass(slots=True)
class RequestClock:
    """Each moment is that of the first choice to reach it."""

    arrival: float
    admission: float | None = None
    first_token: float | None = None

    def timings(self) -> Timings:
        """Up to now, in whichever phase it is."""
        now = time.monotonic()
        admission, first_token = self.admission or now, self.first_token or now
        spans = admission - self.arrival, first_token - admission, now - first_token
        return Timings(*(round(1000 * seconds, 1) for seconds in spans))
