"""A server with keys, TLS, small limits and its own defaults."""

import contextlib
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from oarlock.config.errors import StartError
from oarlock.config.server import ServerConfig
from oarlock.server.http.credentials import ApiKeys, tls_context
from support.api import CHAT, COMPLETIONS, PATIENT, Api, user
from support.servers import Server, serve, wait_for

CIPHER = "ECDHE-ECDSA-CHACHA20-POLY1305"
NAME = 'a "quoted"\\ 100%\nname'


def make_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


def connect(server, trust, key="from-flag"):
    url = server.url.replace("http:", "https:")
    return Api(server, url, verify=trust, headers={"Authorization": f"Bearer {key}"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("secrets")


@pytest.fixture(scope="module")
def server(tiny, folder):
    make_certificate(folder)
    (folder / "keys").write_text("\ufefffirst-key\r\n\r\n second-key \r\n")
    (folder / "template.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    flags = (
        *("--api-key", "from-flag", "--api-key-file", folder / "keys", "--enable-log-requests"),
        *("--ssl-certfile", folder / "cert.pem", "--ssl-keyfile", folder / "key.pem"),
        *("--ssl-ciphers", CIPHER),
        *("--max-num-queued-reqs", 4, "--max-body-bytes", 100_000, "--num-gpu-blocks-override", 32),
        *("--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}'),
        *("--chat-template", folder / "template.jinja", "--trust-request-chat-template"),
        *("--default-chat-template-kwargs", '{"greeting": "Hello"}', "--served-model-name", NAME),
        *("--allowed-origins", "https://app.example", "--root-path", "/llm"),
    )
    with serve(tiny, *flags, *PATIENT) as server:
        yield server


@pytest.fixture
def trust(server, folder):
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.fixture
def api(server, trust):
    return connect(server, trust)


def test_every_route_but_health_and_metrics_needs_a_key(api, server, trust):
    stranger = connect(server, trust, "from-fla").http
    paths = [
        *api.http.get("/openapi.json").json()["paths"],
        "/openapi.json",
        "/docs",
        "/health/../version",
        "/x",
    ]
    open_paths = {path for path in paths if stranger.get(path).status_code != 401}
    assert open_paths == {"/health", "/ping", "/metrics"}
    del stranger.headers["Authorization"]
    assert stranger.post(COMPLETIONS, json={"prompt": "a"}).json() == {"error": "Unauthorized"}


def test_paths_work_with_and_without_the_root_path(api, server, trust):
    assert api.http.get("/llm/version").json() == api.http.get("/version").json()
    stranger = connect(server, trust, "wrong").http
    assert [stranger.get(path).status_code for path in ("/llm/health", "/llm/version")] == [200, 401]


def test_keys_follow_their_file(server, trust, folder):
    def accepted():
        keys = ("first-key", "second-key", "third-key")
        return [key for key in keys if connect(server, trust, key).http.get("/version").is_success]

    assert accepted() == ["first-key", "second-key"]
    (folder / "keys").unlink()
    assert accepted() == ["first-key", "second-key"]
    (folder / "keys").write_text("third-key")
    assert accepted() == ["third-key"]
    (folder / "keys").write_text("")
    assert accepted() == []


def test_the_certificate_follows_its_files(server, trust, folder):
    (folder / "key.pem").write_text("half written")
    assert connect(server, trust).choice()
    assert connect(server, make_certificate(folder)).choice()
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(server, trust).choice()


def test_tls_1_2_has_only_the_listed_ciphers(server, trust):
    def negotiate():
        with trust.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
            connection.connect(("127.0.0.1", server.port))
            return connection.cipher()[0]

    trust.maximum_version = ssl.TLSVersion.TLSv1_2
    assert negotiate() == CIPHER
    trust.set_ciphers("ECDHE-ECDSA-AES256-GCM-SHA384")
    with pytest.raises((ssl.SSLError, ConnectionResetError)):
        negotiate()


def test_unusable_credentials_end_the_start(tiny, tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(StartError, match="holds no key"):
        ApiKeys(ServerConfig(api_key_file=str(tmp_path / "empty")))
    with pytest.raises(StartError, match="empty cannot be used"):
        tls_context(ServerConfig(ssl_certfile=str(tmp_path / "empty")))
    with Server(tiny, "--api-key-file", tmp_path / "absent") as server:
        assert server.process.wait(120) == 2
        assert "absent cannot be used" in server.termination_log.read_text()


def test_a_full_queue_answers_503_until_there_is_room(api):
    with ThreadPoolExecutor() as pool, api.paused():
        admitted = pool.submit(api.answer, prompt=["a"] * 4)
        api.wait_until_waiting(4)
        refused = api.post()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert len(admitted.result()["choices"]) == 4
    assert api.choice()
    assert "5 choices" in api.refusal(prompt=["a"] * 5)["message"]


def test_a_body_of_unstated_length_is_bounded_too(api):
    assert api.http.post(COMPLETIONS, content=(b" " * 10_000 for _ in range(11))).status_code == 413
    assert api.http.post(COMPLETIONS, content=iter([b" " * 90_000, b'{"prompt": "a"}'])).status_code == 200


def test_stalled_uploads_hold_up_only_large_bodies_and_only_while_they_last(api, server, trust):
    head = b"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer from-flag\r\nContent-Length: 100000\r\n\r\n"

    def stall_one_more():
        connection = uploads.enter_context(trust.wrap_socket(socket.socket(), server_hostname="127.0.0.1"))
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(head + b" " * 60_000)
        return large_request_and_large_answer() == [(503, "1")] * 2

    def large_request_and_large_answer():
        answers = [api.post(user="x" * 70_000), api.http.post("/detokenize", json={"tokens": [1] * 10_000})]
        return [(answer.status_code, answer.headers.get("retry-after")) for answer in answers]

    with contextlib.ExitStack() as uploads:
        wait_for(stall_one_more, "the room to fill")
        assert api.choice()
    wait_for(lambda: large_request_and_large_answer() == [(200, None)] * 2, "the room to be given back")


def test_the_advertised_context_is_what_the_pool_holds(api):
    limit = api.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert 480 <= limit <= 512
    assert api.answer(prompt=[50] * (limit - 1), max_tokens=1)["usage"]["total_tokens"] == limit
    assert f"is {limit} tokens" in api.refusal(prompt=[50] * 600)["message"]


def test_the_generation_config_gives_defaults_and_a_cap(api):
    assert api.tokens(temperature=None, max_tokens=100, ignore_eos=True) == api.tokens(
        max_tokens=12, ignore_eos=True
    )


def test_templates_come_from_flags_and_from_trusted_requests(api):
    def prompt(**fields):
        return api.answer(CHAT, messages=user("you"), return_prompt_text=True, **fields)["prompt_text"]

    assert prompt() == "Hello you"
    assert prompt(chat_template_kwargs={"greeting": "Bye", "messages": [], "large": 2**70}) == "Bye you"
    assert prompt(chat_template="{{ bos_token }}{{ messages | length }}") == "<|im_start|>1"
    assert "no" in api.refusal(CHAT, chat_template="{{ raise_exception('no') }}")["message"]
    assert "unsafe" in api.refusal(CHAT, chat_template="{{ messages.__class__.__name__ }}")["message"]


def test_only_allowed_origins_pass_a_browsers_preflight(api):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return api.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert [preflight("https://app.example"), preflight("https://other.example")] == [
        "https://app.example",
        None,
    ]


def test_names_stay_text_and_prompts_and_keys_stay_out_of_logs_and_status(api, server):
    api.choice(prompt="a secret prompt", request_id="mine\nERROR forged")
    api.refusal(prompt=["a secret prompt", 1])
    assert api.metric("vllm:prompt_tokens_total", model_name=NAME) > 0
    assert api.metric("vllm:request_success_total", model_name=NAME, finished_reason="length") > 0
    assert "id mine%0AERROR forged" in server.log
    written = server.log + str(server.status())
    assert not any(secret in written for secret in ("secret prompt", "from-flag", "first-key"))


def test_clients_need_a_certificate_when_it_is_required(tmp_path):
    client = make_certificate(tmp_path)
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    context = tls_context(
        ServerConfig(ssl_certfile=cert, ssl_keyfile=key, ssl_ca_certs=cert, ssl_cert_reqs=2)
    )

    def shake_hands():
        ours, theirs = socket.socketpair()
        with ThreadPoolExecutor() as pool:
            accepted = pool.submit(context.wrap_socket, theirs, server_side=True)
            with client.wrap_socket(ours, server_hostname="127.0.0.1"), accepted.result() as connection:
                return connection.getpeercert()

    with pytest.raises(ssl.SSLError, match="CERTIFICATE"):
        shake_hands()
    client.load_cert_chain(cert, key)
    assert shake_hands()["subject"] == ((("commonName", "test"),),)
