"""Our speed beside llama.cpp's best at each width: python -m benchmarks.cpu.llama_cpp

All of llama.cpp's ways to draft run in the first round, and the fastest in the others. In the paths of GGUF files,
{} stands for F16, Q8_0 or Q4_0.
"""

import argparse
import contextlib
import socket
import statistics
import subprocess
import time
import urllib.request

import draftwood
from benchmarks.common import ROUNDS, WIDTHS, add_prompt_flags, alternate, tasks_of
from draftwood.core.config import EngineConfig
from draftwood.launch.cli.bench.contenders import Ours, Peer
from draftwood.launch.cli.bench.workload import load_tasks

_THREADS = 2


@contextlib.contextmanager
def llama_server(program, gguf, slots, flags):
    """It gets as many slots as there are requests, since spare ones slow a batch down."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", gguf, "--offline", "--host", "127.0.0.1", "--port", port, "-t", _THREADS, "-np", slots]
    command += ["-c", 1024 * slots, "--cache-ram", 0, *flags]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    raise SystemExit(f"This has failed: {' '.join(server.args)}")
                time.sleep(0.2)
            yield Peer(url, {"cache_prompt": False})
        finally:
            server.terminate()


def _is_ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def compare(engine, arguments, width, concurrency):
    figure = "decode_speed" if concurrency == 1 else "throughput"
    ways = {"plain": [], "n-grams": ["--spec-type", "ngram-simple"]}
    if arguments.draft_gguf:
        ways["draft model"] = ["--spec-type", "draft-simple", "-md", arguments.draft_gguf.format(width)]
    contenders = {case: Ours(engine, {"enabled": case == "drafting"}, {}) for case in ("plain", "drafting")}
    with contextlib.ExitStack() as servers:
        peers = {
            f"llama.cpp, {way}": servers.enter_context(
                llama_server(arguments.llama_server, arguments.gguf.format(width), concurrency, flags)
            )
            for way, flags in ways.items()
        }
        alternate(peers | contenders, load_tasks(None, None, 1)[:1], 1, [0])  # A warm-up on another prompt.
        opening = alternate(peers | contenders, tasks := tasks_of(arguments), concurrency, [0])
        speeds = {name: round(opening[name][0][figure], 1) for name in peers}
        best = max(peers, key=speeds.get)
        later = alternate({best: peers[best]} | contenders, tasks, concurrency, range(1, ROUNDS))
    rounds = {name: opening[name] + done for name, done in later.items()}
    print(f"{width} at {concurrency}. The first round: {speeds}")
    peers_speed = statistics.median(each[figure] for each in rounds[best])
    for name, done in rounds.items():
        speed, first, accept = (
            statistics.median(each[key] or 0 for each in done)
            for key in (figure, "first_token_seconds", "accept_length")
        )
        print(
            f"  {name}: {speed:.1f} tokens/s, {speed / peers_speed:.2f}x; first token {first:.2f} s; "
            f"accept length {round(accept, 2) or 'unknown'}; rounds {[round(each[figure], 1) for each in done]}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_prompt_flags(parser)
    parser.add_argument("--llama-server", required=True, help="The program.")
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--draft-gguf")
    parser.add_argument("--model", default=EngineConfig.model)
    parser.add_argument("--draft-model")
    parser.add_argument("--quantization", nargs="+", choices=WIDTHS, default=[*WIDTHS])
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "speculative_draft_model_path": arguments.draft_model}
    settings |= {"cpu_threads": _THREADS, "disable_radix_cache": True, "log_level": "warning"}
    for quantization in arguments.quantization:
        with draftwood.Engine(quantization=quantization, **settings) as engine:
            for concurrency in arguments.concurrency:
                compare(engine, arguments, WIDTHS[quantization], concurrency)


if __name__ == "__main__":
    main()
