"""The cost model's one use of a private name of torch."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    """Inside `with`, it reports each torch operation with its arguments and its result."""

    def __init__(self, report: Callable[[Any, list[Any], Any], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        self._report(function, [*arguments, *(keywords or {}).values()], result)
        return result
