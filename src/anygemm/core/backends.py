"""The back ends that exist. Each operation has a `backends` folder with those that it is written for."""

from typing import NamedTuple


class Backend(NamedTuple):
    name: str
    tuned_for: tuple[int, ...] = ()  # NVIDIA compute capabilities. None of them means that it serves any device.
    has_kernels: bool = True


PORTABLE = Backend("portable")  # It serves whatever a tuned back end lacks or refuses.
REFERENCE = Backend("reference", has_kernels=False)
_TUNED = Backend("hopper", tuned_for=(90,)), Backend("ampere", tuned_for=(80, 86, 89))
BACKENDS = {backend.name: backend for backend in (*_TUNED, PORTABLE, REFERENCE)}
