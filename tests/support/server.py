"""A real `embedstream serve`, or `embedstream up`."""

import httpx

from tests.support.worker import Worker, free_port


class Server(Worker):
    def __init__(self, *flags, command="serve", **options):
        super().__init__("--port", port := free_port(), *flags, command=command, **options)
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def post(self, route, **fields):
        return httpx.post(self.url + route, json=fields, timeout=60, verify=False)
