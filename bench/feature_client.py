"""Measures how fast one target worker takes hidden states from a feature server, with no model and no drafter.

python bench/feature_client.py [--storage /dev/shm] [--row-tokens 512] [--rounds 5]

A stand-in server in another process answers with files that were written beforehand, in the shape of a 27B's six
states. The time covers the requests, the locks, mapping, checking and deleting each file, and laying out the features.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

HIDDEN, LAYERS, TAPS = 5120, 64, [1, 16, 31, 46, 61]
BATCH_TOKENS, MICRO_BATCHES, AHEAD = 4096, 8, 5


def file_of(storage: Path, row: list[int]) -> Path:
    return storage / f"{row[0]}.safetensors"


def serve(storage: Path, ports: "multiprocessing.Queue[int]") -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer({"data": [{"id": "stand-in"}]})

        def do_POST(self) -> None:
            row = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            self.answer({"kv_transfer_params": {"hidden_states_path": str(file_of(storage, row))}})

        def answer(self, body: dict[str, Any]) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    ports.put(server.server_port)
    server.serve_forever()


def measure(storage: Path, url: str, row_tokens: int) -> dict[str, float]:
    import torch
    from blockdraft.engine import engine
    from blockdraft.feature_server.client import Client
    from blockdraft.settings import FeatureServers, ServerSettings
    from safetensors.torch import save_file

    in_batch = BATCH_TOKENS // row_tokens
    rows = [list(range(first, first + row_tokens)) for first in range(1, MICRO_BATCHES * in_batch + 1)]
    states = torch.randn(row_tokens, len(TAPS) + 1, HIDDEN, dtype=torch.bfloat16)
    for row in rows:
        save_file({"token_ids": torch.tensor(row), "hidden_states": states}, file_of(storage, row))
        Path(f"{file_of(storage, row)}.lock").touch()
    batches = [rows[first : first + in_batch] for first in range(0, len(rows), in_batch)]
    with closing(Client(FeatureServers(feature_server=(url,)), ServerSettings(), stall_timeout=900)) as client:
        client.connect()
        began, cpu = time.perf_counter(), time.process_time()
        features = engine.read_served_features(storage, client, TAPS, batches, AHEAD)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    files = len(rows) * states.nbytes
    return {
        "files_gb_per_second": files / seconds / 1e9,
        "features_gb_per_second": features / seconds / 1e9,
        "files_gb_per_cpu_second": files / cpu / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--storage", default="/dev/shm", help="needs 2 GB")
    parser.add_argument("--row-tokens", type=int, default=512, choices=[2**power for power in range(5, 13)])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.storage) as name:
        storage, ports = Path(name), multiprocessing.Queue()
        config = {"model_type": "stand-in", "vocab_size": 2**17, "num_attention_heads": 40}
        (storage / "config.json").write_text(json.dumps(config | {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS}))
        multiprocessing.Process(target=serve, args=[storage, ports], daemon=True).start()
        url = f"http://127.0.0.1:{ports.get()}"
        rounds = [measure(storage, url, arguments.row_tokens) for _ in range(arguments.rounds)]
    for key in rounds[0]:
        values = [each[key] for each in rounds]
        print(f"{key}: median {statistics.median(values):.2f}, from {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()
