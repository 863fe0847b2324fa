"""The file named by `--report`."""

import json
import logging
from pathlib import Path
from typing import Any

from anyreel.errors import OutputError
from anyreel.media import check_writable, write_text_atomically
from anyreel.workers.torchrun import is_follower

logger = logging.getLogger(__name__)


class ReportFile:
    """Checked when made, before the run. An earlier report may be replaced; any other file needs `overwrite`."""

    def __init__(self, path: str | None, output: str, overwrite: bool) -> None:
        self.path = None if path is None or is_follower() else Path(path).expanduser()
        self.earlier: dict[str, Any] = {}
        self._is_ours = False  # Whether the file that is there may go without another word.
        if self.path is None:
            return
        if self.path.resolve() == Path(output).expanduser().resolve():
            raise OutputError(f"--report and --output both name {path}. Give the report a name of its own.")
        check_writable(self.path)
        if self.path.exists():
            self.earlier = _read_report(self.path)
            if not (self.earlier or overwrite):
                raise OutputError(f"{path} exists and is not a report. Choose another name, or pass --overwrite.")
            logger.info("The report will replace %s.", path)
            self._is_ours = True

    def write(self, report: dict[str, Any]) -> None:
        if self.path is not None:
            text = json.dumps(report, indent=2, ensure_ascii=False) + "\n"
            write_text_atomically(self.path, text, quiet=self._is_ours)
            self._is_ours = True


def _read_report(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    is_report = isinstance(content, dict) and "version" in content and ("runs" in content or "execution" in content)
    return content if is_report else {}
