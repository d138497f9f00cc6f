"""`ckiree cache`."""

import click


@click.group(invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """Shows or clears the compiled kernels on disk; by default, shows them.

    \b
      ckiree cache clear
    """
    if not context.invoked_subcommand:
        context.invoke(show)


@cache.command()
def show() -> None:
    """Prints the cache's folder, which CKIREE_CACHE_DIR sets, and how much it holds.

    \b
      ckiree cache show
    """
    from ckiree.runtime.cache import LARGEST_BYTES, entries, folder

    sizes = [entry.bytes for entry in entries()]
    click.echo(f"{folder()}: {_amount(sizes)} of at most {LARGEST_BYTES >> 20} MiB")


@cache.command()
def clear() -> None:
    """Deletes the cached kernels, and nothing else in their folder.

    \b
      ckiree cache clear
    """
    from ckiree.runtime.cache import clear, folder

    click.echo(f"{folder()}: deleted {_amount([entry.bytes for entry in clear()])}")


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} kernel{'s' * (len(sizes) != 1)}, {sum(sizes) / 2**20:.2f} MiB"
