import asyncio
import base64
import contextlib
import io
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import Image

from oarlock.messages.launch import Capacity
from oarlock.server.errors import BadRequest, Unavailable
from oarlock.server.helpers.pool import Helpers
from oarlock.server.media import fetch, prompt, spans
from oarlock.server.media.fetch import Fetcher
from oarlock.server.media.prompt import Media, embeds_payload, image_url
from support.checkpoints import IMAGE_TOKEN
from support.media_inputs import image_file, noise, payload

CAPACITY = Capacity(
    max_model_len=300, num_blocks=32, vocab_size=331, hidden_size=8, dtype="float16", takes_images=True
)
ROWS = torch.arange(32.0).reshape(4, 8)


def embeddings_span(text):
    return spans.embeddings_span(text, CAPACITY, 300, "prompt_embeds")


@pytest.fixture
def image_span(vision_checkpoint):
    return lambda file: spans.image_span(file, False, str(vision_checkpoint), 300, "messages")


@pytest.mark.parametrize(
    "tensor",
    [ROWS, ROWS[None], ROWS.half(), ROWS.bfloat16(), ROWS.T.contiguous().T, torch.nn.Parameter(ROWS)],
)
def test_every_form_of_one_tensor_gives_one_span(tensor):
    span = embeddings_span(payload(tensor))
    assert (span.length, span.data) == (4, ROWS.numpy().tobytes())
    assert span == embeddings_span(embeds_payload(ROWS))
    assert span.digest != embeddings_span(payload(ROWS + 1)).digest


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (ROWS[:, :7], r"\(tokens, 8\).*not \(4, 7\)"),
        (ROWS[0], r"\(tokens, 8\)"),
        (ROWS[:0], r"not \(0, 8\)"),
        (ROWS.expand(2, 4, 8), r"not \(2, 4, 8\)"),
        (ROWS[:1].expand(300, 8), "larger than its payload"),
        (ROWS / ROWS, "NaN"),
        (1 / ROWS, "infinity"),
        (ROWS * 1e4, "65504"),
        (ROWS.to_sparse(), "dense"),
        (ROWS.to("meta"), "dense"),
        (ROWS.long(), "int64"),
        ({"rows": ROWS}, "not a dict"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause(value, cause):
    with pytest.raises(BadRequest, match=cause):
        embeddings_span(payload(value))


@pytest.mark.parametrize("text", ["", "é", "AAAA", payload(ROWS)[:400]])
def test_what_is_no_saved_tensor_is_refused(text):
    with pytest.raises(BadRequest, match="base64 of"):
        embeddings_span(text)


def test_a_payload_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(BadRequest):
        embeddings_span(payload(MakesAFolder()))
    assert not (tmp_path / "made").exists()


def test_an_image_travels_as_its_resized_pixels(image_span):
    span = image_span(image_file(Image.new("RGB", (230, 100), "red")))
    assert (span.length, span.grid, span.data) == (32, (1, 8, 16), b"\xff\0\0" * 224 * 112)


def test_a_digest_covers_both_content_and_shape(image_span):
    tall, wide, blue = (
        image_span(image_file(Image.new("RGB", size, colour)))
        for size, colour in [((112, 448), "red"), ((448, 112), "red"), ((448, 112), "blue")]
    )
    assert tall.data == wide.data
    assert len({tall.digest, wide.digest, blue.digest}) == 3


def test_an_image_is_seen_as_a_viewer_shows_it(image_span):
    picture, exif = noise(112, 56), Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    turned = image_file(picture.rotate(90, expand=True), exif=exif)
    offline = base64.b64decode(image_url(Image.open(io.BytesIO(turned))).partition(",")[2])
    for file in (turned, offline, image_file(picture, "BMP"), image_file(picture, "WEBP", lossless=True)):
        assert image_span(file) == image_span(image_file(picture))
    for mode, colour, shown in [
        ("RGBA", (0, 0, 0, 0), "white"),
        ("I;16", 128 << 8, "#808080"),
        ("1", 1, "white"),
    ]:
        plain = image_span(image_file(Image.new("RGB", (56, 56), shown)))
        assert image_span(image_file(Image.new(mode, (56, 56), colour))) == plain


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"<svg/>", "none of PNG"),
        (lambda: image_file(noise(56, 56), "TIFF"), "none of PNG"),
        (lambda: image_file(noise(56, 56))[:-4000], "damaged"),
        (lambda: image_file(Image.new("1", (9000, 9000))), "9000x9000 is over the limit"),
        (lambda: image_file(noise(1000, 2)), "aspect ratio"),
    ],
)
def test_a_bad_image_is_refused_with_its_cause(image_span, make, cause):
    with pytest.raises(BadRequest, match=cause):
        image_span(make())


@pytest.mark.parametrize(
    ("pieces", "embeds", "images", "cause"),
    [
        ([[], []], ["x"], [], "--enable-prompt-embeds"),
        ([[IMAGE_TOKEN] * 3], [], ["x"] * 3, "allows 2"),
        ([[IMAGE_TOKEN] * 2], [], ["x"], "2 image tokens for 1 images"),
        ([[IMAGE_TOKEN]], [], ["data:image/png,raw"], "base64"),
        ([[IMAGE_TOKEN]], [], ["picture.png"], "must start with"),
        ([[IMAGE_TOKEN]], [], ["file:picture.png"], "--allowed-local-media-path"),
    ],
)
def test_a_prompt_is_refused_before_a_helper_is_needed(run, vision_checkpoint, pieces, embeds, images, cause):
    media = Media(str(vision_checkpoint), CAPACITY, False, [], 2)
    with pytest.raises(BadRequest, match=cause):
        run(media.build_prompt(pieces, embeds, images, "messages"))


def test_decoded_bytes_are_bounded_for_one_prompt_and_for_all(run, vision_checkpoint, monkeypatch):
    async def in_this_process(_, function, *arguments, **limits):
        await asyncio.sleep(0)
        return function(*arguments)

    async def build(*counts):
        prompts = (media.build_prompt([[IMAGE_TOKEN] * n], [], [url] * n, "messages") for n in counts)
        return [type(result) for result in await asyncio.gather(*prompts, return_exceptions=True)]

    url, image_bytes = image_url(noise(56, 56)), 56 * 56 * 3
    monkeypatch.setattr(Helpers, "run", in_this_process)
    monkeypatch.setattr(prompt, "MAX_PROMPT_BYTES", 3 * image_bytes)
    monkeypatch.setattr(prompt, "MAX_BYTES_IN_PROGRESS", 4 * image_bytes)
    media = Media(str(vision_checkpoint), CAPACITY, False, [], 9)
    assert run(build(4)) == [BadRequest]
    assert run(build(3, 3)) == [Unavailable, tuple]
    assert run(build(3)) == [tuple]


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["Host"].partition(":")[0])
        elsewhere = f"http://localhost:{self.server.server_port}/picture"
        target = {"/moved": "/picture", "/away": elsewhere, "/loop": "/loop"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"picture")
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 16))
            if self.path == "/stuck":
                self.rfile.read()  # until the client hangs up

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.hosts, site.url = [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def fetcher():
    return Fetcher(["127.0.0.1"], None)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def test_an_allowed_host_is_fetched_through_a_redirect(run, site, fetcher):
    assert run(fetcher.fetch(f"{site.url}/moved", "messages")) == b"picture"


def test_nothing_is_fetched_by_default(run, site):
    site.hosts.clear()
    with pytest.raises(BadRequest, match="--allowed-media-domains"):
        run(Fetcher([], None).fetch(f"{site.url}/picture", "messages"))
    assert not site.hosts


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://localhost:{port}/picture", "'localhost' is not in"),
        ("http://127.0.0.1@localhost:{port}/picture", "'localhost' is not in"),
        ("http://127.0.0.1:{port}/away", "'localhost' is not in"),
        ("http://127.0.0.1:{port}/loop", "redirects more than"),
        ("http://127.0.0.1:{port}/missing", "404"),
        ("http://127.0.0.1:{port}/endless", "over the limit"),
        ("http://127.0.0.1:{port}/\n", "could not be fetched"),
    ],
)
def test_a_fetch_stays_on_allowed_hosts_and_within_limits(run, site, fetcher, url, cause, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_BYTES", 1 << 20)
    with pytest.raises(BadRequest, match=cause):
        run(fetcher.fetch(url.format(port=site.server_port), "messages"))
    assert "localhost" not in site.hosts


def test_a_download_that_stalls_is_given_up(run, site, fetcher, monkeypatch):
    monkeypatch.setattr(fetch, "DEADLINE_S", 0.2)
    with pytest.raises(BadRequest, match="did not arrive"):
        run(fetcher.fetch(f"{site.url}/stuck", "messages"))


def test_files_are_read_only_from_the_allowed_folder(run, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    (folder / "my cat").write_bytes(b"cat")
    (tmp_path / "private").write_bytes(b"private")
    (folder / "link").symlink_to(tmp_path / "private")
    fetcher = Fetcher([], str(folder))
    assert run(fetcher.fetch((folder / "my cat").as_uri(), "messages")) == b"cat"
    for name in ("../private", "%2e%2e/private", "link", "missing", "", "%00"):
        with pytest.raises(BadRequest, match="no readable file"):
            run(fetcher.fetch(f"{folder.as_uri()}/{name}", "messages"))
