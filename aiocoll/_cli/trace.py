"""``aiocoll trace``: merges the ranks' trace files into one."""

import json
import os
from pathlib import Path
from typing import Any

import click

from aiocoll._diagnostics.trace import SUFFIX

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=_FILE, default="trace.json", help="The merged file.")
def trace(paths: tuple[Path, ...], output: Path) -> None:
    """Merge what the ranks wrote by AIOCOLL_TRACE or dump_trace(), for Perfetto or Chrome.

    PATHS are trace files, or folders of them. The default is the folder in AIOCOLL_TRACE.
    """
    if not paths:
        if not (folder := os.environ.get("AIOCOLL_TRACE", "").strip()):
            raise click.UsageError("name the folder that AIOCOLL_TRACE pointed to")
        paths = (Path(folder).expanduser(),)
    found = (path.glob(f"*{SUFFIX}") if path.is_dir() else [path] for path in paths)
    # By length first, so that rank 10 follows rank 9.
    files = sorted(
        {file.resolve() for some in found for file in some},
        key=lambda file: (file.name.rpartition("-rank")[0], len(file.name), file),
    )
    if output.resolve() in files:
        raise click.UsageError(f"{output} is one of the files to merge. Give another --output")
    if not files:
        raise click.ClickException(
            f"found no *{SUFFIX} file. Ranks write them as they close, if AIOCOLL_TRACE is set"
        )
    events: list[dict[str, Any]] = []
    tracks: dict[tuple[Path, object], int] = {}
    for file in files:
        # Several groups each have a rank 0, so every file's tracks get numbers of their own.
        events += (
            {**event, "pid": tracks.setdefault((file, str(event.get("pid"))), len(tracks) + 1)}
            for event in _read(file)
        )
    try:
        output.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from error
    click.echo(f"Merged {len(files)} traces into {output}")


def _read(file: Path) -> list[dict[str, Any]]:
    try:
        return [dict(event) for event in json.loads(file.read_bytes())["traceEvents"]]
    except OSError as error:
        raise click.ClickException(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise click.ClickException(f"{file} is not a trace, or is cut short") from error
