"""The retries and connections of the reward clients, against a server with scripted responses."""

import signal
import socket
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from prefsmith import PrefsmithError, RewardClient, RewardFunction, compute_score
from prefsmith.inference.client import prefsmith_reward
from prefsmith.inference.client.protocol_client import ProtocolClient

CONVERSATIONS = [{"prompt": "Well?", "response": "Yes."}]


@pytest.fixture
def sleep_seconds(monkeypatch):
    """The delays between the client's attempts. They are recorded instead of slept."""
    delays = []
    monkeypatch.setattr(prefsmith_reward, "time", SimpleNamespace(sleep=delays.append))
    return delays


@pytest.fixture
def server():
    """A server that sends each (status code, Retry-After) in `failures`, and then a reward of 1.5."""
    state = SimpleNamespace(failures=[], requests=[], closes_connections=False)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            state.requests.append(
                SimpleNamespace(peer=self.client_address, path=self.path, headers=self.headers)
            )
            status_code, retry_after = state.failures.pop(0) if state.failures else (200, None)
            body = b'{"rewards": [1.5]}' if status_code == 200 else b'{"error": {"message": "Busy."}}'
            self.send_response(status_code)
            self.send_header("Content-Length", str(len(body)))
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(body)
            self.close_connection = state.closes_connections

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        yield state
        http_server.shutdown()


def test_client_honours_retry_after_up_to_120_seconds(server, sleep_seconds):
    server.failures += [(429, "20"), (503, "7.5"), (429, "3600")]
    assert RewardClient(server.url).score(CONVERSATIONS) == [1.5]
    assert sleep_seconds == [20, 7.5, 120]


@pytest.mark.parametrize("retry_after", [None, "0", "-5", "soon"])
def test_client_backs_off_seven_times_without_a_longer_retry_after(server, sleep_seconds, retry_after):
    server.failures += [(429, retry_after)] * 8
    with pytest.raises(PrefsmithError, match="answered 429: Busy"):
        RewardClient(server.url).score(CONVERSATIONS)
    assert sleep_seconds == pytest.approx([0.5, 1, 2, 4, 8, 15, 30], rel=0.25)


def test_client_retries_once_if_the_server_has_never_succeeded(server, sleep_seconds):
    server.failures += [(503, None)] * 2
    with pytest.raises(PrefsmithError, match="answered 503"):
        RewardClient(server.url).score(CONVERSATIONS)
    assert len(sleep_seconds) == 1


@pytest.mark.parametrize(("closes_connections", "connection_count"), [(False, 1), (True, 3)])
def test_connection_is_reused_and_reopened_without_delay(
    server, sleep_seconds, closes_connections, connection_count
):
    server.closes_connections = closes_connections
    for _ in range(3):
        assert compute_score(None, "Yes.", extra_info={"prompt": "Well?"}, url=server.url) == 1.5
    assert len({request.peer for request in server.requests}) == connection_count and not sleep_seconds


@pytest.mark.parametrize("policy", ["skip", -5])
@pytest.mark.parametrize("status_code", [401, 422, 500, 503])
def test_server_error_never_becomes_a_reward(server, sleep_seconds, policy, status_code):
    server.failures += [(status_code, None)] * 2
    with pytest.raises(PrefsmithError, match=f"answered {status_code}"):
        RewardFunction(server.url, unscorable=policy)(["Well?"], ["Yes."])


def test_proxy_gets_absolute_url_and_its_own_credentials(server, monkeypatch):
    monkeypatch.setattr(prefsmith_reward, "_is_loopback", lambda host: False)
    monkeypatch.setenv("http_proxy", server.url.replace("//", "//me:a%40b@"))
    monkeypatch.setenv("no_proxy", "")
    assert RewardClient(server.url.replace("//", "//:key@") + "/base/v1?a=b").score(CONVERSATIONS) == [1.5]
    (request,) = server.requests
    assert request.path == f"{server.url}/base/score?a=b"
    assert request.headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:a@b').decode()}"
    assert request.headers["Authorization"] == f"Basic {b64encode(b':key').decode()}"


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "http://", "http://127.0.0.1:port", "http://[::1", "http://a b"]
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(PrefsmithError, match="URL is invalid"):
        RewardClient(url)


def test_interrupt_does_not_wait_for_stalled_protocol_requests():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = ProtocolClient(f"http://127.0.0.1:{listener.getsockname()[1]}", None, "vllm", str)
        interrupt_arguments = (threading.main_thread().ident, signal.SIGINT)
        is_released = threading.Event()
        has_timed_out = threading.Event()

        def stall_request():
            with listener.accept()[0] as connection:
                connection.recv(10_000)
                signal.pthread_kill(*interrupt_arguments)
                if not is_released.wait(30):
                    has_timed_out.set()
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")

        threading.Thread(target=stall_request, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            client.request_rewards([([], None)], on_progress=int)
        assert not has_timed_out.is_set()
        is_released.set()
