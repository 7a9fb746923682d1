"""A TCP proxy on loopback that counts bytes and can cut a connection, as a bad network does."""

import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """Set `cut_after["up"]` or `["down"]` to cut, once, when that many bytes have gone that way in all.

    `drop_answer_to` loses the answer to the next request that holds those bytes. With `stay_down`, a cut is for good.
    """

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.moved = {"up": 0, "down": 0}
        self.cut_after = {}
        self.drop_answer_to = None
        self.stay_down = False
        self.cuts = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.stay_down and self.server.cuts:
            return
        self.dropping = False
        with socket.create_connection(self.server.upstream) as upstream:
            threading.Thread(target=self._pump, args=(upstream, self.request, "down"), daemon=True).start()
            self._pump(self.request, upstream, "up")

    def _pump(self, source, sink, way):
        proxy = self.server
        with suppress(OSError):
            while data := source.recv(1 << 16):
                proxy.moved[way] += len(data)
                if proxy.drop_answer_to and proxy.drop_answer_to in data:
                    proxy.drop_answer_to, self.dropping = None, True
                elif proxy.moved[way] > proxy.cut_after.get(way, float("inf")) or (self.dropping and way == "down"):
                    proxy.cut_after.pop(way, None)
                    proxy.cuts += 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
