"""A small client for tests. The fixture in `conformance` checks all that it gets."""

import json
import time

import httpx
import psutil


def user(text):
    return [{"role": "user", "content": text}]


def raw_post(body, key="none"):
    text = json.dumps(body)
    headers = f"host: localhost\r\nauthorization: Bearer {key}\r\ncontent-length: {len(text)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode()


class Api:
    def __init__(self, url, model=None, key=None):
        self.model = model
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, limits=limits, trust_env=False)

    def get(self, path, status=200):
        response = self.http.get(path)
        assert response.status_code == status, response.text
        return response.json()

    def timed_get(self, path, pid):
        """Return the response, and the seconds that it waited while the server's process `pid` computed.

        Time in which other programs had the cores does not count.
        """
        process = psutil.Process(pid)
        began, computed = time.monotonic(), sum(process.cpu_times()[:2])
        response = self.http.get(path)
        return response, min(time.monotonic() - began, sum(process.cpu_times()[:2]) - computed)

    def send(self, path, **body):
        return self.http.post(path, content=json.dumps({"model": self.model} | body))

    def post(self, path, status=200, **body):
        response = self.send(path, **body)
        assert response.status_code == status, response.text
        return response.json()

    def lines(self, path, headers=None, **body):
        body = {"model": self.model, "stream": True} | body
        with self.http.stream("POST", path, json=body, headers=headers) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            yield from filter(None, response.iter_lines())

    def events(self, path, **body):
        data = [line.removeprefix("data: ") for line in self.lines(path, **body) if line.startswith("data: ")]
        if path != "/v1/messages":
            assert data.pop() == "[DONE]"
        return list(map(json.loads, data))

    def complete(self, prompt, status=200, **body):
        return self.post("/v1/completions", status, prompt=prompt, **body)

    def chat(self, messages, status=200, **body):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.post("/v1/chat/completions", status, messages=messages, **body)

    def text(self, prompt, **body):
        return self.complete(prompt, **body)["choices"][0]["text"]

    def message(self, messages, **body):
        return self.chat(messages, **body)["choices"][0]["message"]

    def pieces(self, prompt, **body):
        return [
            chunk["choices"][0]["text"] for chunk in self.events("/v1/completions", prompt=prompt, **body)
        ]

    def chunks(self, messages, **body):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.events("/v1/chat/completions", messages=messages, **body)


def saying(text):
    """The parameters that make any model write exactly this."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}
