"""The constants that turn counts into times. None has been measured by this project."""

from dataclasses import dataclass

from draftwood.workers.cost_model.launches import Launch

ACCEPT_LENGTHS = {4: 2.6, 8: 3.1, 16: 3.5}  # Assumed for any draft model, by the nodes of a tree.


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The defaults are for RTX PRO 6000 cards on PCIe."""

    multiprocessors: int = 188
    bandwidth: float = 1.5e12  # Bytes a second.
    l2_bandwidth: float = 6e12  # For activations, which the launch before has just written.
    l2_bytes: int = 32 << 20  # The most activations of one launch that are taken to stay there, a quarter of its size.
    arithmetic: float = 300e12  # FLOPs a second: 60% of the 504 TFLOPS that are its peak in dense bfloat16.
    launch_seconds: float = 2.5e-6  # Inside a graph.
    serial_seconds: float = 0.5e-6  # For each dependent round of a loop, which is about one trip to memory.
    nccl_seconds: float = 24e-6
    one_shot_seconds: float = 9e-6
    one_shot_bytes: int = 64 << 10  # The largest all-reduce that does not go through NCCL.
    link_bandwidth: float = 25e9
    drafting_host_seconds: float = 1.1e-3  # The device idles so long in a step with trees, by benchmarks/host_time.py.

    def seconds_of(self, launch: Launch, held: float) -> float:
        """`held` of its bytes are weights and caches, and the others are activations."""
        activations = sum(launch.sizes.values()) - held
        rate = self.l2_bandwidth if activations <= self.l2_bytes else self.bandwidth
        moving = held / self.bandwidth + activations / rate + launch.repeated_bytes / self.l2_bandwidth
        filled = min(launch.programs / self.multiprocessors, 1)
        working = max(moving / filled, launch.flops / self.arithmetic / filled, launch.rounds * self.serial_seconds)
        return launch.count * self.launch_seconds + launch.trips * self.serial_seconds + working

    def collective(self, ranks: int, size: int, *, reduces: bool) -> tuple[float, float]:
        """The bytes that a rank sends for a tensor of `size` bytes, and the seconds that takes."""
        is_one_shot = reduces and size <= self.one_shot_bytes
        # A ring reduces and then gathers each rank's part. Otherwise every peer gets the whole tensor.
        sent = (ranks - 1) * size * (2 / ranks if reduces and not is_one_shot else 1)
        return sent, (self.one_shot_seconds if is_one_shot else self.nccl_seconds) + sent / self.link_bandwidth
