"""What planning needs to know about a device."""

from typing import NamedTuple


class Device(NamedTuple):
    kind: str  # "nvidia", "amd", or torch's device type for anything else.
    name: str
    arch: int | str = 0  # NVIDIA's compute capability as 90, AMD's processor as "gfx942".
    sms: int = 1
    shared_memory: int = 1 << 16  # Bytes that one block may use.
    warp_size: int = 32
    clusters: tuple[int, ...] = ()  # Entry i: how many clusters of i + 1 SMs run at once.
    sm_memory: int = 0  # Bytes that the blocks on an SM share, if more than `shared_memory`.

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("nvidia", "amd")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, or 0 for every other device."""
        return self.arch if isinstance(self.arch, int) else 0


# One card of each architecture, to plan and compile for when it is not at hand.
TARGETS = {
    "sm80": Device("nvidia", "A100", 80, 108, 166912),
    "sm86": Device("nvidia", "A10", 86, 72, 101376),
    "sm89": Device("nvidia", "L40S", 89, 142, 101376),
    "sm90": Device("nvidia", "H100", 90, 132, 232448, clusters=(132, 66, 39, 30, 22, 17, 15, 15)),
    "sm100": Device("nvidia", "B200", 100, 148, 232448),
    "sm120": Device("nvidia", "RTX 5090", 120, 170, 101376),
    "gfx942": Device("amd", "MI300X", "gfx942", 304, 65536, warp_size=64),
}
