"""Runs a JavaScript module in headless Chromium, on a page that is served on localhost."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""
_PAGE = """<!doctype html><body><script type="module">
const tell = (answer) => fetch("/", { method: "POST", body: JSON.stringify(answer) });
import("./main.mjs")
  .then((main) => main.default())
  .then((value) => tell({ value }), (error) => tell({ error: String(error.stack ?? error) }));
</script>"""


class PageError(Exception):
    """The script threw, or gave no answer."""


def chromium() -> str | None:
    """The browser that `$CHROMIUM` names, or else one on the path."""
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


def run_in_browser(site: Path, script: str, *, isolated: bool = True, seconds: float = 600) -> Any:
    """What the script's default export returns. It can fetch the files of `site`.

    Only a page that is `isolated` from other origins may share memory between threads.
    """
    (site / "main.html").write_text(_PAGE)
    (site / "main.mjs").write_text(script)
    answers: queue.Queue[dict[str, Any]] = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self) -> None:
            if isolated:
                self.send_header("Cross-Origin-Opener-Policy", "same-origin")
                self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def do_POST(self) -> None:
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_: object) -> None:
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Chromium refuses to run as root with its sandbox.
        flags = [*_FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
        url = f"http://127.0.0.1:{server.server_port}/main.html"
        command = [chromium() or "chromium", *flags, f"--user-data-dir={profile}", url]
        with subprocess.Popen(
            command, stderr=subprocess.DEVNULL, start_new_session=True
        ) as browser:
            try:
                answer = answers.get(timeout=seconds)
            except queue.Empty:
                answer = {"error": f"the page gave no answer in {seconds} s"}
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    if "error" in answer:
        raise PageError(answer["error"])
    return answer.get("value")
