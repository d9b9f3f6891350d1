"""Start, overload, departures, failures and the stop, as clients and probes see them."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serve.support import GENERATIONS, until
from tsubu_runtime import BackendError, NumericalError, png


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def probes(api):
    return api.http.get("/healthz").status_code, api.http.get("/readyz").status_code


def wait_for_pending(api, count):
    until(lambda: api.metric("tsubu_pending_pictures") == count)


def test_it_is_alive_at_once_and_ready_after_the_warm_up(start, engine):
    engine.hold()
    api = start(wait=False)
    engine.wait_until_held()
    assert probes(api) == (200, 503)
    with pytest.raises(openai.InternalServerError, match="still loading") as caught:
        api.generate()
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "5")
    engine.release()
    until(lambda: probes(api) == (200, 200))


def test_requests_share_a_batch_and_a_full_queue_gives_429(start, engine, background):
    api = start(max_queue=4)
    engine.hold()
    calls = [background(api.generate, extra={"seed": 0})]
    engine.wait_until_held()
    calls.append(background(api.generate, "a cat", {"seed": 10, "guidance_scale": 2}, n=2))
    wait_for_pending(api, 3)
    with pytest.raises(openai.RateLimitError) as caught:
        api.generate(n=2)
    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("queue_full", "1")
    calls.append(background(api.openai.with_options(max_retries=9).images.generate, prompt="a dog", n=2))
    until(lambda: api.metric("tsubu_requests_total", status="429") >= 2)
    calls.append(background(api.generate, extra={"seed": 20}))
    wait_for_pending(api, 4)
    engine.release()
    assert [len(call.result().data) for call in calls] == [1, 2, 2, 1]
    assert engine.finished[:2] == [[0], [10, 11, 20]]
    until(lambda: api.metric("tsubu_requests_total", status="200") == 4)
    assert (api.metric("tsubu_batch_size_count"), api.metric("tsubu_batch_size_sum")) == (3, 6)
    assert api.metric("tsubu_stage_seconds_total", stage="step") > 0


def test_a_client_that_leaves_cancels_its_work_running_or_queued(api, engine, background):
    engine.hold()
    running = api.ask(seed=1)
    engine.wait_until_held()
    queued, stayer = api.ask(seed=2), background(api.generate, extra={"seed": 3})
    wait_for_pending(api, 3)
    running.close()
    queued.close()
    wait_for_pending(api, 1)
    engine.release()
    assert stayer.result().data[0].seed == 3
    assert (engine.started, engine.finished) == ([[1], [3]], [[3]])
    assert api.metric("tsubu_requests_total", status="499") == 2


@pytest.mark.parametrize(
    ("framing", "sent"),
    [
        ({"Content-Length": "99"}, b""),
        ({"Content-Length": "99"}, b'{"prompt": "a"}'),
        ({"Transfer-Encoding": "chunked"}, b'5\r\n{"pro\r\n'),
    ],
)
def test_an_abandoned_upload_counts_as_a_client_that_left(api, engine, framing, sent):
    connection = http.client.HTTPConnection("127.0.0.1", api.port)
    connection.request("POST", GENERATIONS, sent, {"Content-Type": "application/json"} | framing)
    connection.close()
    until(lambda: "tsubu_requests_total{" in api.scrape())
    assert [api.metric("tsubu_requests_total", status=status) for status in ("499", "400")] == [1, 0]
    assert engine.started == []


def test_encoding_holds_up_neither_the_engine_nor_the_server(api, monkeypatch, background):
    encoding, go, encode = threading.Event(), threading.Event(), png.encode
    monkeypatch.setattr(png, "encode", lambda image: (encoding.set(), go.wait(60), encode(image))[-1])
    first = background(api.generate)
    assert encoding.wait(60)
    assert api.generate(output_format="jpeg").data
    assert not first.done()
    go.set()
    assert first.result().data


def test_a_stop_turns_readiness_off_and_finishes_what_was_accepted(api, engine, background):
    engine.hold()
    calls = [background(api.generate, n=n) for n in (1, 5)]
    wait_for_pending(api, 6)
    api.server.should_exit = True
    until(lambda: probes(api) == (200, 503))
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        api.generate()
    engine.release()
    assert [len(call.result().data) for call in calls] == [1, 5]


def failing(error):
    def fault(_):
        raise error

    return fault


def test_nan_is_named_and_not_retried(api, engine):
    engine.fault = failing(NumericalError("the step stage gave NaN"))
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match="step stage"):
            api.openai.with_options(max_retries=2).images.generate(prompt="a")
    assert len(engine.started) == 3
    assert probes(api) == (200, 200)


@pytest.mark.parametrize("kind", [BackendError, RuntimeError])
def test_an_engine_that_keeps_failing_fails_liveness(capfd, api, engine, kind, caplog):
    engine.fault = failing(kind("/secret/path"))
    for _ in range(3):
        assert probes(api)[0] == 200
        with pytest.raises(openai.InternalServerError, match="its log has the cause") as caught:
            api.generate()
        assert "secret" not in caught.value.response.text
        assert caught.value.request_id
    assert probes(api)[0] == 503
    until(lambda: api.metric("tsubu_requests_total", status="500") == 3)
    until(lambda: "/secret/path" in caplog.text + capfd.readouterr().err)
    engine.reset()
    assert api.generate().data
    assert probes(api)[0] == 200
