#!/usr/bin/env python3
"""Load a running `kgen serve`. Needs the standard library only.

    load.py rate URL   tokens a second that clients receive while all of them decode
    load.py waits URL  a stream's longest gap beside a long prompt, and a cached turn's first token
    load.py schema URL one request's rate under a JSON schema, and without it
    load.py soak URL   mixed requests, bad bodies and disconnects; fails if anything leaks
    load.py worst URL  the costliest requests that the limits allow; fails if a plain one has to wait
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter
from dataclasses import dataclass

CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
# Allocators keep a little of what was freed.
MOST_GROWTH = 48 << 20
# In seconds, for four tokens of a tiny model.
MOST_WAIT = 2


async def post(url: str, path: str, body: bytes, leave_after: int | None = None) -> list[tuple[float, bytes]]:
    """The response as it arrived, with times. `leave_after` hangs up after that many reads."""
    address = urllib.parse.urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    reads: list[tuple[float, bytes]] = []
    while len(reads) != leave_after and (data := await reader.read(1 << 16)):
        reads.append((time.perf_counter(), data))
    writer.close()
    return reads


async def rate(url: str, clients: int, depth: int, tokens: int, picky: int, seed: int) -> float:
    """The rate of the plain clients together. The `picky` ones among all ask for logprobs."""
    rng = random.Random(seed)

    def body(index: int) -> bytes:
        prompt = [rng.randrange(256) for _ in range(depth)]
        logprobs = 5 if index < picky else None
        return json.dumps({"prompt": prompt, "max_tokens": tokens, "stream": True, "logprobs": logprobs}).encode()

    streams = await asyncio.gather(*(post(url, "/v1/completions", body(index)) for index in range(clients)))
    # A token that ends inside a character brings no event, so this errs on the low side.
    arrivals = [
        [at for at, data in reads for _ in range(data.count(b'"finish_reason":null'))] for reads in streams[picky:]
    ]
    if not all(arrivals):
        sys.exit("a client got no tokens")
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    if end <= start:
        sys.exit("the clients never all decoded at once; raise --tokens, or the server's --parallel")
    return sum(start < at <= end for times in arrivals for at in times) / (end - start)


async def waits(url: str, depth: int, seed: int) -> str:
    rng = random.Random(seed)

    async def complete(prompt: list[int], tokens: int) -> list[float]:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        reads = await post(url, "/v1/completions", json.dumps(body).encode())
        return [at for at, data in reads if b'"finish_reason"' in data]

    stream = asyncio.create_task(complete(rng.choices(range(256), k=64), 2000))
    await asyncio.sleep(0.2)
    history, start = rng.choices(range(256), k=depth), time.perf_counter()
    end, times = (await complete(history, 1))[0], await stream
    if not times[0] < start < end < times[-1]:
        sys.exit("the stream did not last as long as the prompt; lower --depth")
    gap = max(later - earlier for earlier, later in itertools.pairwise(times))
    asked = time.perf_counter()
    first = (await complete(history + rng.choices(range(256), k=256), 1))[0] - asked
    return (
        f"a prompt of {depth} tokens took {end - start:.2f} s, with gaps of up to {gap * 1e3:.0f} ms beside it; "
        f"256 more took {first * 1e3:.0f} ms"
    )


async def chat_rate(url: str, tokens: int, fields: dict[str, object]) -> float:
    """The median of five answers, each from its first token to its last."""
    messages = [{"role": "user", "content": "List many people as JSON, each with a name, an age and a hobby."}]
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    rates = []
    for seed in range(5):
        reads = await post(url, CHAT, json.dumps(body | fields | {"seed": seed}).encode())
        times = [at for at, data in reads if re.search(rb'"content":"[^"]', data)]
        [count] = re.findall(rb'"completion_tokens":(\d+)', b"".join(data for _, data in reads))
        rates.append((int(count) - 1) / (times[-1] - times[0]))
    return statistics.median(rates)


async def schema(url: str, tokens: int) -> str:
    text = {"type": "string", "maxLength": 40}
    fields = {"name": text, "age": {"type": "integer", "minimum": 0, "maximum": 120}, "hobby": text}
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    people = {"name": "people", "schema": {"type": "array", "items": person, "minItems": 100}}
    free = await chat_rate(url, tokens, {"ignore_eos": True})
    bound = await chat_rate(url, tokens, {"response_format": {"type": "json_schema", "json_schema": people}})
    return f"{bound:.0f} tokens a second under a schema, and {free:.0f} without: {bound / free:.0%}"


@dataclass
class Case:
    name: str
    path: str
    body: bytes
    status: int = 200
    leave_after: int | None = None


def draw(rng: random.Random) -> Case:
    text = f"Topic {rng.randrange(4)}. " * 7 + " ".join(str(rng.randrange(99)) for _ in range(rng.randrange(12)))
    messages = [{"role": "user", "content": text}]
    limit = rng.randint(1, 12)

    def body(**fields: object) -> bytes:
        common = {"messages": messages, "max_tokens": limit, "stream": rng.random() < 0.5}
        return json.dumps(common | fields).encode()

    schema = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    tools = [{"name": "f", "input_schema": SCHEMA}]
    return rng.choice(
        [
            Case("chat", CHAT, body(stop="1")),
            Case("odds", CHAT, body(logprobs=True, frequency_penalty=1)),
            Case("schema", CHAT, body(response_format=schema)),
            Case("completion", "/v1/completions", body(prompt=text)),
            Case("response", "/v1/responses", body(input=text, max_output_tokens=limit)),
            Case("call", "/v1/messages", body(tools=tools, tool_choice={"type": "any"})),
            Case("left at once", CHAT, body(max_tokens=None), leave_after=0),
            Case("left midway", CHAT, body(max_tokens=None, stream=True, logprobs=limit > 6), leave_after=limit),
            Case("cut JSON", CHAT, body()[: rng.randrange(40)], 400),
            Case("wrong type", CHAT, body(temperature="hot"), 400),
            Case("bad token", "/v1/completions", body(prompt=[1, 1 << 30]), 400),
        ]
    )


def settled_metrics(url: str) -> dict[str, float]:
    for _ in range(600):
        time.sleep(0.1)
        with urllib.request.urlopen(f"{url}/metrics") as response:
            lines = [line.split() for line in response.read().decode().splitlines() if not line.startswith("#")]
        metrics = {name: float(value) for name, value in lines}
        if not any(value for name, value in metrics.items() if name.startswith("kgen_requests")):
            return metrics
    sys.exit("requests are still running a minute after their clients left")


async def soak(url: str, clients: int, requests: int) -> None:
    rng = random.Random(0)
    tally: Counter[str] = Counter()

    async def client(cases: list[Case]) -> None:
        while cases:
            case = cases.pop()
            reply = b"".join(data for _, data in await post(url, case.path, case.body, case.leave_after))
            failed = case.status == 200 and (b'"type":"error"' in reply or b"response.failed" in reply)
            if case.leave_after is None and (int(reply[9:12]) != case.status or failed):
                sys.exit(f"{case.name}: {reply!r}")
            tally[case.name] += 1

    memory = []
    for _ in range(4):
        cases = [draw(rng) for _ in range(requests // 4)]
        await asyncio.gather(*(client(cases) for _ in range(clients)))
        metrics = settled_metrics(url)
        pages = {state: int(metrics[f'kgen_kv_pages{{state="{state}"}}']) for state in ("free", "cached", "active")}
        memory.append(metrics.get("process_resident_memory_bytes", 0))
        print(f"after {tally.total()} requests: pages {pages}, {memory[-1] / 1e6:.0f} MB resident", flush=True)
        if pages["active"]:
            sys.exit("pages leaked")
    print(dict(tally))
    if memory[-1] - memory[1] > MOST_GROWTH:
        sys.exit("memory grew over the second half")


def costly_bodies(context: int) -> dict[str, tuple[str, dict[str, object]]]:
    """Each is just within one of the limits on a request."""
    user = {"role": "user", "content": "Hi"}
    nested = [[[[[0]]]]] * 99_000
    call = {"id": "c", "function": {"name": "f", "arguments": json.dumps({"a": nested})}}

    def wide(count: int, schema: object) -> dict[str, object]:
        return {"type": "object", "properties": {f"key_{index}": schema for index in range(count)}}

    def chat(**fields: object) -> tuple[str, dict[str, object]]:
        return CHAT, {"messages": [user], "max_tokens": 1} | fields

    def said(text: str) -> tuple[str, dict[str, object]]:
        return chat(messages=[{"role": "user", "content": text}])

    scored = {"prompt": [[5] * 23] * 1000, "echo": True, "logprobs": 20, "max_tokens": 0}
    return {
        "many words": said("1,2,3,4," * 1_040_000),
        "one word": said("=" * min(8_300_000, 128 * (context - 64))),
        "many messages": chat(messages=[user, {"role": "assistant", "content": "a"}] * 49_000),
        "nested arguments": chat(messages=[user, {"role": "assistant", "tool_calls": [call]}]),
        "nested tools": ("/v1/responses", {"input": "Hi", "max_tokens": 1, "tools": [{"name": "f", "x": nested}]}),
        "wide schema": chat(json_schema=wide(9, wide(1000, {"type": "string"}))),
        "long enum": chat(json_schema={"enum": [f"word {index}" for index in range(99_000)]}),
        "long grammar": chat(grammar="root ::= " + '"a"? ' * 3990),
        "long regex": chat(guided_regex=r"\w" * 4000 + "." * 250_000),
        "many patterns": chat(json_schema=wide(21, {"type": "string", "pattern": r"\pL" * 4000})),
        "kept logprobs": ("/v1/completions", scored),
        "token pieces": ("/tokenize", {"content": "1," * 500_000, "with_pieces": True}),
    }


def context_of(url: str) -> int:
    with urllib.request.urlopen(f"{url}/v1/models") as response:
        return int(json.load(response)["data"][0]["max_model_len"])


async def worst(url: str, clients: int) -> None:
    plain = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}).encode()

    async def status(path: str, body: bytes) -> int:
        return int((await post(url, path, body))[0][1][9:12])

    for name, (path, fields) in costly_bodies(context_of(url)).items():
        body = json.dumps(fields, separators=(",", ":")).encode()
        crowd, waits = asyncio.gather(*(status(path, body) for _ in range(clients))), []
        while not crowd.done():
            start = time.perf_counter()
            if await status(CHAT, plain) != 200:
                sys.exit(f"{name}: a plain request was refused")
            waits.append(time.perf_counter() - start)
            await asyncio.sleep(0.1)
        statuses = Counter(crowd.result())
        print(f"{name}: statuses {dict(statuses)}; a plain request took at most {max(waits):.2f} s", flush=True)
        if max(waits) > MOST_WAIT or max(statuses) > 400:
            sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=["rate", "waits", "schema", "soak", "worst"])
    parser.add_argument("url", help="such as http://127.0.0.1:8080")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--depth", type=int, default=512, help="rate and waits: tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=192, help="rate and schema: tokens of each answer")
    parser.add_argument("--picky", type=int, default=0, help="rate: clients that ask for logprobs")
    parser.add_argument("--requests", type=int, default=2000, help="soak")
    args = parser.parse_args()
    if args.test == "soak":
        asyncio.run(soak(args.url, args.clients, args.requests))
        return
    if args.test == "worst":
        asyncio.run(worst(args.url, args.clients))
        return
    if args.test == "waits":
        print(asyncio.run(waits(args.url, args.depth, seed=random.randrange(1 << 32))))
        return
    if args.test == "schema":
        print(asyncio.run(schema(args.url, args.tokens)))
        return
    # The first run of a batch size records its graph. The second finds the prompts cached.
    for name in ("cold", "warm"):
        measured = asyncio.run(rate(args.url, args.clients, args.depth, args.tokens, args.picky, seed=0))
        print(f"{name}: {measured:.0f} tok/s over {args.clients - args.picky} plain clients", flush=True)


if __name__ == "__main__":
    main()
