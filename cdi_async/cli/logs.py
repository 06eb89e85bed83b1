"""Logs that are readable on a terminal and JSON elsewhere. Fields come from a record's `extra`."""

import json
import logging
import sys
import time
from enum import StrEnum

from cdi_async.errors import printable


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = {
            "time": f"{moment}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f"  {name}={value}" for name, value in _fields(record).items())
        text = printable(record.getMessage() + fields)
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {text}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def _mark_dry_run(record: logging.LogRecord) -> bool:
    """Label every record, since controllers log their writes without knowing that they are dry runs."""
    record.dry_run = True
    return True


def configure(level: Level = Level.INFO, *, dry_run: bool = False) -> None:
    """Log to standard error. Libraries are held to warnings: their debug output may quote credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(TerminalFormatter() if sys.stderr.isatty() else JsonFormatter())
    if dry_run:
        handler.addFilter(_mark_dry_run)
    logging.basicConfig(
        handlers=[handler], level=logging.ERROR if level is Level.ERROR else logging.WARNING, force=True
    )
    logging.getLogger("cdi_async").setLevel(level.name)
