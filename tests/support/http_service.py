"""A tiny server to run as a service: `python http_service.py PORT [HOST]`.

GET /pid answers with its process id, /env/NAME with a variable, and /file/NAME with 200 once that file
exists. /crash ends it mid-request, and /close stops it listening but leaves it alive. Any other path
gets 404, or no answer while a file named `overloaded` exists.
"""

import os
import socket
import socketserver
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

COMMAND = [sys.executable, "-P", __file__, "{port}"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.split("/")[1:]:
            case ["pid"]:
                self.reply(200, str(os.getpid()))
            case ["env", name]:
                self.reply(200, os.environ[name])
            case ["file", name]:
                self.reply(200 if Path(name).exists() else 503)
            case ["crash"]:
                print("crashing on request", flush=True)
                # Like a real crash, it drops its client a moment before its port closes.
                self.server.shutdown()
                self.connection.shutdown(socket.SHUT_RDWR)
                time.sleep(0.1)
                os._exit(3)
            case _ if Path("overloaded").exists():
                pass
            case ["close"]:
                self.server.shutdown()
                self.server.socket.close()
                self.reply(200)
            case _:
                self.reply(404)

    def reply(self, status, text=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256


if __name__ == "__main__":
    host = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1"
    Server.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = Server((host, int(sys.argv[1])), Handler)
    server.serve_forever(poll_interval=0.02)
    time.sleep(600)
