"""Choosing which tests run, and in what environment."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.errors import AnygemmError

Test = Callable[..., Any]


def get_arch_major() -> int:
    """The first number of the current GPU's compute capability: 9 on Hopper."""
    require_gpu("get_arch_major")
    return torch.cuda.get_device_capability()[0]


def test_filter(condition: Callable[[], object]) -> Callable[[Test], Test]:
    """Decorate a function to run only if `condition()` holds when it is called, and else to say that it did not."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def filtered(*args: Any, **kwargs: Any) -> Any:
            if condition():
                return test(*args, **kwargs)
            print(f"{test.__name__}: skipped, as its condition does not hold\n")
            return None

        return filtered

    return decorate


test_filter.__test__ = False  # type: ignore[attr-defined]  # Or pytest collects it from any module that imports it.


def ignore_env(name: str, condition: Callable[[], object]) -> Callable[[Test], Test]:
    """Decorate a function to run without the environment variable `name`, if `condition()` holds when it is called."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def shielded(*args: Any, **kwargs: Any) -> Any:
            hidden = os.environ.pop(name, None) if condition() else None
            try:
                return test(*args, **kwargs)
            finally:
                if hidden is not None:
                    os.environ[name] = hidden

        return shielded

    return decorate


def require_gpu(operation: str) -> None:
    if not torch.cuda.is_available():
        raise AnygemmError(f"{operation}: it needs a GPU, and torch finds none")
