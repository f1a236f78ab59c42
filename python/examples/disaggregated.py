"""One process prefills a prompt, and another decodes from its KV cache.

It fails unless the tokens equal those of a single process. It needs `torch`, and `transformers`
5.27 or later.
"""

import argparse
import json
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import rdma_kit

PATIENCE: float = 600


def layers_of(cache: Any) -> list[torch.Tensor]:
    return [half.contiguous() for layer in cache.layers for half in (layer.keys, layer.values)]


def step(model: Any, tokens: list[int], cache: Any) -> int:
    """Extends the cache, and gives the likeliest next token."""
    before: int = cache.get_seq_length()
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([tokens]), cache=cache).logits
    if cache.get_seq_length() != before + len(tokens):
        sys.exit("the model has ignored the cache; upgrade `transformers`")
    return int(logits[0, -1].argmax())


def decode(model: Any, first: int, cache: Any, count: int) -> list[int]:
    tokens: list[int] = [first]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(name: str, address: Connection) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    with rdma_kit.Engine("127.0.0.1:0") as engine:
        address.send(engine.address)
        decoder: rdma_kit.Peer = engine.accept(PATIENCE)
        request: rdma_kit.Message | None = decoder.receive(PATIENCE)
        if request is None:
            sys.exit("no prompt has come")
        cache: Any = DynamicCache()
        first: int = step(model, json.loads(request.data), cache)
        layers: list[torch.Tensor] = layers_of(cache)
        decoder.share(engine.pool(layers, "r"), "cache")
        read: rdma_kit.Transfer = decoder.expect(PATIENCE)
        decoder.send(json.dumps([first, layers[0].shape, read.id]).encode())
        # A server would give the pages to its next request now, whatever the outcome.
        read.wait()


def fetch(model: Any, address: str, prompt: list[int]) -> tuple[int, Any]:
    """Gives the first token and the cache, from the other process."""
    with rdma_kit.Engine() as engine:
        prefiller: rdma_kit.Peer = engine.connect(address)
        prefiller.send(json.dumps(prompt).encode())
        answer: rdma_kit.Message | None = prefiller.receive(PATIENCE)
        if answer is None:
            sys.exit("the prefill has ended early")
        first, shape, read = json.loads(answer.data)
        remote: rdma_kit.RemotePool = prefiller.pool("cache")
        layers: torch.Tensor = torch.empty(len(remote.regions), *shape, dtype=model.dtype)
        offsets: torch.Tensor = torch.arange(len(layers)) * layers[0].nbytes
        pages: rdma_kit.PageList = remote.prepare_read(
            engine.pool(layers), offsets, offsets, remote.regions
        )
        pages.start(expected_as=read).wait()
        print(f"{pages.nbytes} bytes of cache came over {prefiller.rails[0].transport}")
    cache: Any = DynamicCache()
    for index in range(len(layers) // 2):
        cache.update(layers[2 * index], layers[2 * index + 1], index)
    return first, cache


def main() -> None:
    parser: argparse.ArgumentParser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The river runs past the old mill, where")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=24)
    arguments: argparse.Namespace = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    prompt: list[int] = tokenizer.encode(arguments.prompt)
    most: int = model.config.max_position_embeddings
    if not prompt or not 1 <= arguments.tokens <= most - len(prompt):
        parser.error(f"it needs a prompt and at least 1 new token, and at most {most} in all")

    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    worker = spawning.Process(target=prefill, args=(arguments.model, theirs), daemon=True)
    worker.start()
    theirs.close()
    tokens: list[int] = decode(model, *fetch(model, ours.recv(), prompt), arguments.tokens)
    worker.join(PATIENCE)
    print(repr(tokenizer.decode(prompt + tokens)))

    cache: Any = DynamicCache()
    if tokens != decode(model, step(model, prompt, cache), cache, arguments.tokens):
        sys.exit("the tokens differ from those of a single process")
    if worker.exitcode != 0:
        sys.exit("the prefill has failed")
    print(f"all {len(tokens)} tokens equal those of a single process")


if __name__ == "__main__":
    main()
