"""The tool-call formats by name, and which one a chat template speaks."""

from draftwood.text.tools.base import ToolFormat
from draftwood.text.tools.hermes import Hermes
from draftwood.text.tools.kimi import Kimi
from draftwood.text.tools.qwen3_coder import Qwen3Coder

FORMATS: dict[str, ToolFormat] = {"hermes": Hermes(), "qwen3_coder": Qwen3Coder(), "kimi_k2": Kimi()}

_SIGNS = {"<|tool_calls_section_begin|>": "kimi_k2", "<parameter=": "qwen3_coder", "<tool_call>": "hermes"}


def choose_format(parser: str, template: str) -> tuple[str, bool]:
    """The format's name, and whether the template itself shows tools to the model."""
    if parser == "auto":
        spoken = next((name for sign, name in _SIGNS.items() if sign in template), None)
        return spoken or "hermes", spoken is not None and "tools" in template
    return parser if parser in FORMATS else "hermes", "tools" in template
