"""Downloads by the Hub's own client, from a local server, become a worker's progress."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import tqdm

from stepline.workers import progress
from stepline.workers.hf.downloads import reporting_downloads

HALF = bytes(11 * 10**6)


def test_a_download_is_reported_while_it_lasts(tmp_path):
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for header in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": 2 * len(HALF)}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(HALF)
            deadline = time.monotonic() + 20
            while not seen and time.monotonic() < deadline:
                seen.extend(each for each in progress.current() if each.done >= 10)
                time.sleep(0.01)
            self.wfile.write(HALF)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub, reporting_downloads("a/b"):
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        hf_hub_download("a/b", "weights", endpoint=f"http://127.0.0.1:{hub.server_port}", cache_dir=tmp_path)
        hub.shutdown()
        assert not progress.current()
    assert [(each.what, each.total) for each in seen] == [("Downloading a/b", 22)]


def test_of_two_bars_for_one_file_the_one_ahead_counts():
    with reporting_downloads("a/b"):
        network, disk = (tqdm(total=50 * 10**6, disable=True) for _ in range(2))
        network.update(30 * 10**6)
        disk.update(20 * 10**6)
        assert [each.done for each in progress.current()] == [30]
        disk.update(30 * 10**6)  # The rest came from a cache.
        assert not progress.current()
