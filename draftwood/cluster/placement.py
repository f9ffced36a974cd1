"""Which Ray bundle each process takes."""

from dataclasses import dataclass

from draftwood.workers.blueprint import Blueprint

# The processes take turns on the cores, and `cpu_threads` sets how many they use, so this only marks their place.
_CPU = 0.05


@dataclass(frozen=True)
class Seat:
    bundle: int
    gpus: float = 0
    cpus: float = _CPU


@dataclass(frozen=True)
class Placement:
    controller: Seat
    workers: dict[int | None, Seat]  # By rank; None is the drafter.

    @property
    def bundles(self) -> list[dict[str, float]]:
        seats = [self.controller, *self.workers.values()]
        bundles = []
        for index in range(max(seat.bundle for seat in seats) + 1):
            here = [seat for seat in seats if seat.bundle == index]
            amounts = {"CPU": round(sum(seat.cpus for seat in here), 4), "GPU": sum(seat.gpus for seat in here)}
            bundles.append({name: amount for name, amount in amounts.items() if amount})
        return bundles

    @property
    def links_gpus(self) -> bool:
        """Whether the drafter has a GPU other than rank 0's, so that their link can use NCCL."""
        drafter = self.workers.get(None)
        return drafter is not None and drafter.gpus > 0 and drafter.bundle != 0


def place(blueprint: Blueprint, free_gpus: int) -> Placement:
    ranks, on_gpu = blueprint.config.tp_size, blueprint.device == "cuda"
    workers: dict[int | None, Seat] = {rank: Seat(rank, int(on_gpu)) for rank in range(ranks)}
    if blueprint.drafter:
        if not on_gpu or blueprint.drafter.dtype is None:
            workers[None] = Seat(0)
        elif free_gpus > ranks:
            workers[None] = Seat(ranks, 1)
        else:  # The last rank's GPU, which is not rank 0's unless there is only one.
            workers[None] = workers[ranks - 1] = Seat(ranks - 1, 0.5)
    return Placement(Seat(0), workers)
