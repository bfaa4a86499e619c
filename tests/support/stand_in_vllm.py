"""A server that speaks enough of vLLM's HTTP API for TRL's own client. It echoes prompts, and has faults on demand."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlparse

import torch
from formula import token_logps
from harness import Row
from peft import PeftModel
from tiny_models import EOS, load_model


@dataclass
class Engine:
    folder: str
    url: str = ""
    logprobs_mode: str = "processed_logprobs"
    return_sampling_mask: bool = False
    offset: float = 0.0
    """Added to each true log-prob."""
    length: int | None = None
    """Of each completion. By default, that of its prompt and two more."""
    death: str | None = None
    """After one generation, `process` stops listening, and `engine` answers with errors."""
    prompts: list = field(default_factory=list)
    """Of every row asked for."""
    model: object = None

    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "tiny"}]}
        if path == "/server_info":
            model = {"logprobs_mode": self.logprobs_mode, "return_sampling_mask": self.return_sampling_mask}
            rest = {"lora_config": {"max_lora_rank": 8, "max_loras": 2}, "parallel_config": {"data_parallel_size": 1}}
            return {"vllm_config": {"model_config": model | {"max_model_len": 2048}, **rest}}
        if path == "/v1/load_lora_adapter":
            self.model = PeftModel.from_pretrained(load_model(self.folder), body["lora_path"])
        if path == "/v1/completions":
            return {"choices": [self.choice(ids, body, index) for ids in body["prompt"] for index in range(body["n"])]}
        if path == "/inference/v1/generate":
            sampling = body["sampling_params"]
            return {"choices": [self.choice(body["token_ids"], sampling, index) for index in range(sampling["n"])]}
        return {}

    @torch.no_grad()
    def choice(self, prompt, sampling, index):
        """The prompt again, and a digit that tells a group's rows apart."""
        digit = 4 + (index if sampling["n"] > 1 else len(self.prompts)) % 10
        self.prompts.append(prompt)
        ids = [*(prompt * self.length)[: self.length - 2], digit, EOS] if self.length else [*prompt, digit, EOS]
        logps = (token_logps(self.model, Row(prompt, ids, 0, {}), sampling["temperature"]) + self.offset).tolist()
        content = [
            {"token": f"token_id:{token}", "token_id": token, "logprob": logp, "top_logprobs": []}
            for token, logp in zip(ids, logps, strict=True)
        ]
        masks = [sorted({token, 2, 3}) for token in ids]
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": {"content": content}, "sampling_mask": masks}


@contextmanager
def serving(engine):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            if engine.death and engine.prompts:
                return self.send_error(500)
            reply = json.dumps(engine.answer(urlparse(self.path).path, body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    def serve():
        with server:
            while not done.is_set() and not (engine.death == "process" and engine.prompts):
                server.handle_request()

    server, done = HTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    server.timeout, engine.url = 0.05, f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield engine
    finally:
        done.set()
        thread.join()
