"""`conrod cache`."""

import typer

from conrod.cli import options, output
from conrod.cli.progress import progress
from conrod.errors import ConrodError
from conrod.store import Cache

app = typer.Typer(help="Show or empty the cache of compiled models.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def info(as_json: options.Json = False) -> None:
    """Show where the cache is, and what it holds."""
    usage = Cache().usage()
    if as_json:
        output.document(
            {
                "folder": usage.folder and str(usage.folder),
                "entries": usage.entries,
                "bytes": usage.bytes,
                "limit_bytes": usage.limit_bytes,
                "kinds": {name: kind._asdict() for name, kind in usage.kinds.items()},
            }
        )
    elif usage.folder is None:
        output.line("There is no cache folder. Set CONROD_CACHE to choose one.")
    else:
        output.line(f"{usage.folder} holds {output.byte_count(usage.bytes)} of {output.byte_count(usage.limit_bytes)}.")
        if usage.kinds:
            output.line()
            rows = ([name, str(kind.entries), output.byte_count(kind.bytes)] for name, kind in usage.kinds.items())
            output.table(["kind", ">entries", ">size"], rows)


@app.command()
def clear(as_json: options.Json = False) -> None:
    """Remove what Conrod wrote to the cache folder, and nothing else."""
    cache = Cache()
    with progress() as report:
        report("Clearing the cache", 0, 1)
        freed = cache.clear()
    if as_json:
        output.document({"freed_bytes": freed})
    else:
        output.line(f"Freed {output.byte_count(freed)}.")
    if left := cache.usage().entries:
        raise ConrodError(f"{output.counted(left, 'file')} could not be removed from {cache.folder}")
