"""Tell which GPUs an engine will see, without using them."""

import torch

from anygemm.core.device import Device
from anygemm.runtime.backends import is_installed


def identify_gpus() -> list[Device]:
    """Each kind of visible card once. Unlike `describe_device`, this makes no context that could take its memory."""
    if not (torch.version.cuda or torch.version.hip):  # The engine may live in another environment.
        return list(dict.fromkeys(_ask_the_driver()))
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    kind = "amd" if torch.version.hip else "nvidia"
    found = [Device(kind, card.name, 0 if torch.version.hip else card.major * 10 + card.minor) for card in cards]
    return list(dict.fromkeys(found))


def _ask_the_driver() -> list[Device]:
    if not is_installed("cuda.bindings"):
        return []
    from anygemm.runtime import driver

    return [Device("nvidia", name, arch) for name, arch in driver.list_gpus()]
