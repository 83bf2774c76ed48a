"""Fills a page's template, in which all text is escaped, and writes the page."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from blockdraft.errors import UserError

_DOCTYPE = b"<!DOCTYPE html>"


@contextmanager
def refusing_bad_records(run: str | Path) -> Iterator[None]:
    """Around code that takes the keys and types of a run's records on trust."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The metrics or the summary of {run} is not as `train` writes it: {error!r}.") from error


def render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters |= {"duration": duration, "plain": _plain}
    return environment.get_template(template).render(values)


def page_path(out: str | Path) -> Path:
    """A page may replace only a page, so that a slip in --out costs no run its files."""
    path = Path(out).expanduser()
    if path.exists() and not (path.is_file() and _may_replace(path)):
        raise UserError(f"{path} exists and is not an HTML page. Give --out a file's name, such as runs.html.")
    return path


def write_page(page: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.stem}.{os.getpid()}.partial")  # `train` and `report` may write at once
    try:
        partial.write_text(page, encoding="utf-8", errors="replace")
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _may_replace(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".html" or file.read(len(_DOCTYPE)) in (b"", _DOCTYPE)


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
