import http.client
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from runner.config.generate import ServeConfig
from runner.inference.serving.protocol import TOKEN_VARIABLE, access_problems
from tests.support import refusal
from tests.support.generation import PROMPTS, generate, server

# OpenAI's client calls its completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
SLOW = {"prompt": "a", "temperature": 0, "max_tokens": 90, "n": 40}
LIMITS = "serve.max_queue=40", "serve.max_body_bytes=20000", "serve.max_request_tokens=3800"
LIMITS += ("serve.max_tokens=95",)


@pytest.fixture(scope="module")
def url(run):
    with server(f"checkpoint.load={run}", "generate.batch_size=4", *LIMITS) as process:
        yield process.url


@pytest.fixture(scope="module")
def web(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def client(url, web):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=web)


@pytest.fixture(scope="module")
def greedy(run, tmp_path_factory):
    return generate(tmp_path_factory.mktemp("greedy"), run, PROMPTS, "generate.top_k=1")


def put(web, **body):
    reply = web.put("/api", content=json.dumps(body))  # a plain body, as Megatron's client sends
    assert reply.status_code == 200, reply.text
    return reply.json()


def queue_becomes(web, wanted):
    while not wanted(web.get("/health").json()["queue"]):
        time.sleep(0.01)


def start_request(url, body, headers=()):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body), dict(headers))
    return connection


def test_the_openai_client_lists_and_completes(client, greedy, run):
    assert [model.id for model in client.models.list()] == [run.name]
    reply = client.completions.create(prompt=PROMPTS, **GREEDY)
    assert [choice.text for choice in reply.choices] == [row["text"] for row in greedy]
    assert reply.usage.completion_tokens == sum(row["length"] for row in greedy)
    assert reply.usage.prompt_tokens == len("".join(PROMPTS).encode())
    assert reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(client, echo):
    asked = {"model": "any", "prompt": ["ab", "é"], "n": 2, "seed": 3, "max_tokens": 40}
    asked |= {"echo": echo, "logprobs": 2, "stop": ["e", "zz"]}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage and len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for field in ("tokens", "text_offset"):
            streamed = [item for part in parts for item in getattr(part.logprobs, field)]
            assert streamed == getattr(choice.logprobs, field)


def test_both_protocols_score_a_prompt_as_it_was_generated(client, web, greedy):
    row = greedy[1]
    ids = [*row["prompt"].encode(), *row["tokens"]]
    reply = client.completions.create(model="", prompt=ids, max_tokens=0, echo=True, logprobs=3)
    scores = reply.choices[0].logprobs
    assert len(scores.tokens) == len(ids) and scores.token_logprobs[0] is None
    assert scores.token_logprobs[-12:] == pytest.approx(row["logprobs"], abs=1e-3)
    assert [max(top.values()) for top in scores.top_logprobs[-12:]] == scores.token_logprobs[-12:]
    scored = put(web, prompts=[row["prompt"], "a"], tokens_to_generate=0, logprobs=True)
    assert scored["text"] == [row["prompt"], "a"]
    assert scored["logprobs"] == [pytest.approx(scores.token_logprobs[1:12], abs=1e-3), []]


def test_megatron_replies_hold_the_prompt(web, greedy):
    reply = put(web, prompts=PROMPTS, tokens_to_generate=12, top_k=1, logprobs=True, no_log=True)
    assert reply["text"] == [row["prompt"] + row["text"] for row in greedy]
    assert reply["segments"][1][:12] == list("Hello, world")
    assert [len(row) + 1 for row in reply["logprobs"]] == list(map(len, reply["segments"]))
    assert put(web, prompts=[""], add_BOS=True)["segments"][0][0] == "<|endoftext|>"
    stopped = put(web, prompts=["a"], top_k=1, stop_token=greedy[0]["tokens"][0])
    assert stopped["text"] == ["a"] and stopped["logprobs"] is None


def test_megatron_seeds_and_newlines(web):
    hot = {"prompts": ["a"] * 16, "temperature": 100, "tokens_to_generate": 30, "random_seed": 1}
    free = put(web, **hot)["text"]
    assert any("\n" in text for text in free)
    assert put(web, **hot, stop_on_eol=True)["text"] == [text.partition("\n")[0] for text in free]
    assert put(web, prompts=["a"])["text"] != put(web, prompts=["a"])["text"]


def test_concurrent_clients_get_their_own_answers(client, greedy):
    def ask(number):
        return client.completions.create(prompt=PROMPTS[number % 7], **GREEDY).choices[0].text

    with ThreadPoolExecutor(14) as pool:
        assert list(pool.map(ask, range(42))) == [row["text"] for row in greedy] * 6


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", "isn't JSON"),
        (b"\xff", "isn't JSON"),
        (b"[" * 5000, "isn't JSON"),
        (b'{"prompts": ["\\ud800"]}', "isn't JSON"),
        (b'{"prompts": ["a"], "temperature": NaN}', "temperature"),
        (b"[]", "JSON object"),
        ({"prompts": None}, "prompts"),
        ({"prompts": "a"}, "prompts"),
        ({"prompts": []}, "1 to 40"),
        ({"prompts": ["a"] * 41}, "1 to 40"),
        ({"prompts": [""]}, "add_BOS"),
        ({"prompts": ["a", "x" * 97]}, "prompt 2"),
        ({"prompts": ["x" * 95] * 40}, "3800"),
        ({"tokens_to_generate": 0}, "logprobs"),
        ({"prompts": ["abc"], "tokens_to_generate": 95}, "94 at most"),
        ({"tokens_to_generate": 10**30}, "95 at most"),
        ({"tokens_to_generate": True}, "tokens_to_generate"),
        ({"temperature": 0}, "temperature"),
        ({"top_k": 1001}, "top_k"),
        ({"top_k": 5, "top_p": 0.5}, "not both"),
        ({"top_p_decay": 0.5}, "need top_p"),
        ({"beam_width": 2}, "beam_width is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_megatron_refusals_have_a_message(web, body, expected):
    content = body if isinstance(body, bytes) else json.dumps({"prompts": ["a"]} | body)
    reply = web.put("/api", content=content)
    assert reply.status_code == 400 and expected in reply.json()["message"]


@pytest.mark.parametrize(
    "bad",
    [
        *({"prompt": prompt} for prompt in ([257], [-1], [], [[]], ["a", 1], [10**30])),
        {"n": 10**9},
        {"stop": [""]},
        {"logprobs": 21},
        {"presence_penalty": 1},
        {"best_of": 2},
    ],
    ids=str,
)
def test_the_openai_client_understands_refusals(client, bad):
    with pytest.raises(openai.BadRequestError, match=r"prompt|completions|stop|logprobs|_"):
        client.completions.create(**{"model": "any", "prompt": "a"} | bad)


def test_other_refusals(web):
    assert web.put("/api", content=b" " * 20001).status_code == 413
    assert web.put("/api", content=iter([b" " * 20001])).status_code == 413
    assert "PUT /api" in web.post("/api").json()["message"]
    assert web.get("/v1/models", headers={"Host": "elsewhere.example"}).status_code == 403


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(url, web, stream):
    connection = start_request(url, SLOW | {"stream": stream})
    queue_becomes(web, lambda length: length > 0)
    assert web.post("/v1/completions", json=SLOW).status_code == 429
    connection.close()
    lengths = []
    queue_becomes(web, lambda length: lengths.append(length) or length == 0)
    assert all(length > 8 for length in lengths[:-1]), "the queue was worked off, not dropped"


@pytest.mark.fast
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_any_address_but_loopback_needs_a_token(monkeypatch, host):
    monkeypatch.setenv(TOKEN_VARIABLE, " ")
    assert TOKEN_VARIABLE in next(access_problems(ServeConfig(host=host)))
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    assert not list(access_problems(ServeConfig(host=host)))


def test_a_taken_port_is_named(run, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"serve.port={taken.getsockname()[1]}"
        assert port in refusal(capfd, "task=serve", f"checkpoint.load={run}", port)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def test_health_fails_while_a_rank_is_frozen_and_recovers_with_it(run, greedy):
    command = f"checkpoint.load={run}", "parallel.tp=2", "serve.health_timeout_s=1"
    with (
        server(*command) as process,
        httpx.Client(base_url=process.url, timeout=120, trust_env=False) as web,
    ):

        def health_becomes(status):
            deadline = time.monotonic() + 30
            while (reply := web.get("/health")).status_code != status:
                assert time.monotonic() < deadline, reply.text
                time.sleep(0.1)
            return reply.json()

        health_becomes(200)
        port = int(process.url.rpartition(":")[2])
        (rank_1,) = [
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if (ports := [c.laddr.port for c in child.net_connections()])
            and port not in ports
            and not child.children()
        ]
        rank_1.suspend()
        try:
            assert health_becomes(503)["status"] == "stalled"  # with no request under way
        finally:
            rank_1.resume()
        assert health_becomes(200)["status"] == "ok"
        reply = web.post("/v1/completions", json={"prompt": "a", **GREEDY})
        assert reply.json()["choices"][0]["text"] == greedy[0]["text"]


def test_ranks_idle_past_their_time_out_and_stop_on_sigterm(run, greedy):
    layout = "parallel.tp=2", "parallel.pp=2", "parallel.timeout_s=5", "serve.grace_s=0"
    allowed = {"Authorization": "Bearer secret"}
    with (
        server(f"checkpoint.load={run}", *layout, **{TOKEN_VARIABLE: "secret"}) as process,
        httpx.Client(base_url=process.url, timeout=120, trust_env=False) as web,
    ):
        assert web.get("/health").status_code == 200
        assert web.get("/v1/models").status_code == 401
        assert web.put("/api", headers={"Authorization": "Bearer other"}).status_code == 401
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        before = cpu_seconds(family)
        time.sleep(6)
        assert len(family) > 4 and cpu_seconds(family) - before < 1
        reply = web.post("/v1/completions", json={"prompt": "a", **GREEDY}, headers=allowed)
        assert reply.json()["choices"][0]["text"] == greedy[0]["text"]

        connection = start_request(process.url, SLOW | {"n": 128}, allowed)
        queue_becomes(web, lambda length: length > 0)
        process.send_signal(signal.SIGTERM)
        assert connection.getresponse().status == 503
        assert process.wait() == 0
        assert "Traceback" not in process.stdout.read()
