"""Compiles the digits model to WebAssembly, and serves a page that reads what you draw."""

import shutil
import sys
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlfc

FOLDER = Path(__file__).parent


def write_site(site: Path) -> None:
    """Any server of static files will do for these."""
    site.mkdir(parents=True, exist_ok=True)
    library = mlfc.build(FOLDER.parent / "digits/digits.onnx", target="llvm -mtriple=wasm32-wasi")
    library.export(site / "digits.wasm")
    shutil.copy(FOLDER / "index.html", site)


def main(site: Path) -> None:
    write_site(site)
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Ctrl-C to stop", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/web"))
