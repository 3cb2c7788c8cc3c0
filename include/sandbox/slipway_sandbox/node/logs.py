"""The kubelet's log endpoint, which the API server calls for `kubectl logs`."""

import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from slipway_sandbox.node.pod import PodRunner


def serve_logs(port: int, tls: ssl.SSLContext, find: Callable[[str], PodRunner | None]) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query, parts = dict(parse_qsl(url.query)), url.path.split("/")  # /containerLogs/namespace/pod/container
            runner = find(parts[3]) if len(parts) == 5 and parts[1] == "containerLogs" else None
            previous = query.get("previous") == "true"
            if not (container := runner and (runner.previous if previous else runner.current or runner.previous)):
                self.send_error(400, "The container has not run.")
                return
            self.send_response(200)
            self.end_headers()
            since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
            if "sinceSeconds" in query:
                since = datetime.now(UTC) - timedelta(seconds=int(query["sinceSeconds"]))
            tail = int(query.get("tailLines", 0))
            while True:
                last_round = container.ended or query.get("follow") != "true"
                for since, line in [entry for entry in list(container.lines)[-tail:] if entry[0] > since]:
                    stamp = since.strftime("%Y-%m-%dT%H:%M:%S.%f000Z ") if query.get("timestamps") == "true" else ""
                    self.wfile.write(stamp.encode() + line)
                if last_round:
                    return
                tail = 0
                time.sleep(0.2)

        def handle(self) -> None:
            with suppress(OSError):  # A caller without a certificate, or one that left.
                super().handle()

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
