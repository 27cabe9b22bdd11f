"""`mlfc cache`: where the compile cache is, and emptying it."""

from typing import Annotated

from typer import Option

from mlfc.cli.terminal import plain
from mlfc.errors import OptionError
from mlfc.support.cache import MAX_BYTES, open_cache


def show_cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry first.")] = False,
) -> None:
    """Show the compile cache's folder and size.

    MLFC_CACHE names the folder, and MLFC_CACHE=off turns the cache off.

    \b
    mlfc cache
    mlfc cache --clear
    """
    if (cache := open_cache()) is None:
        print("the cache is off, since MLFC_CACHE says so")
        return
    if clear:
        cache.trim(0)
    sizes = cache.sizes()
    if clear and sizes:
        raise OptionError(f"cannot empty {cache.folder}; check its access, or try again")
    print(plain(f"{cache.folder}: {len(sizes):,} entries, {sum(sizes):,} bytes of {MAX_BYTES:,}"))
