"""A web service that keeps a kilobyte of every request. It prints its port."""

import ctypes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PR_SET_PTRACER = 0x59616D61
history = {}


def remember(path):
    history[len(history)] = path.encode().ljust(1000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        remember(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *_):
        pass


# Yama would otherwise let only an ancestor attach.
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(-1), 0, 0, 0)
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
