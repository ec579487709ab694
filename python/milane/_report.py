"""Results that are both data and text."""

from typing import Any


class Report(dict[str, Any]):
    """The fields of a result, as the command's `--json` gives them; `str` gives it in words."""

    def __init__(self, fields: dict[str, Any], text: str) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text
