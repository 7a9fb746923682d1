"""A TCP proxy on loopback that counts bytes and can cut a connection, as a bad network does."""

import itertools
import socket
import socketserver
import threading
from contextlib import suppress

import httpx


class Proxy(socketserver.ThreadingTCPServer):
    """Set `cut_after["up"]` or `["down"]` to cut, once, when that many bytes have gone that way in all.

    `drop_answer_to` loses the answer to the next request that holds those bytes. With `stay_down`, a cut is for good.
    """

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = _address(url)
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

    def choose_upstream(self):
        return None if self.stay_down and self.cuts else self.upstream


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        if not (address := self.server.choose_upstream()):
            return
        self.dropping = False
        with suppress(ConnectionRefusedError), socket.create_connection(address) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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


class Balancer(Proxy):
    """Gives each new connection to the next of the gateways whose `/readyz` answers 200, and closes it if none does."""

    request_queue_size = 128

    def __init__(self, urls):
        super().__init__(urls[0])
        self._ready, self._turns, self._stopping = dict.fromkeys(urls, True), itertools.count(), threading.Event()
        for url in urls:
            threading.Thread(target=self._watch, args=(url,), daemon=True).start()

    def server_close(self):
        self._stopping.set()
        super().server_close()

    def choose_upstream(self):
        ready = [url for url, is_ready in self._ready.items() if is_ready]
        return _address(ready[next(self._turns) % len(ready)]) if ready else None

    def _watch(self, url):
        with httpx.Client(timeout=3, trust_env=False, verify=False) as client:
            while not self._stopping.wait(0.5):
                try:
                    self._ready[url] = client.get(f"{url}/readyz").is_success
                except httpx.TransportError:
                    self._ready[url] = False


def _address(url):
    return "127.0.0.1", int(url.rpartition(":")[2])
