"""The HTTP server of the page: its static files, and an API in which the `X-Owner` header names the browser."""

import asyncio
import collections
import contextlib
import dataclasses
import errno
import logging
import mimetypes
import os
import re
import socket
import stat
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from adllie.options import EnhanceOptions
from adllie.photos.output_plan import VIDEO_SUFFIXES, can_copy_source, get_output_name
from adllie.pipeline import Pipeline, Restoration, sample_pixels
from adllie.ui.library import Entry, Library, reduce_restoration
from adllie_arch.errors import UserError
from adllie_model.image_io.photo import RAW_SUFFIXES, SUFFIXES, Photo, encode_photo
from adllie_model.image_io.pixels import to_unit_range

HOST, DEFAULT_PORT = "127.0.0.1", 7860
MAX_UPLOAD_BYTES = 2 * 10**9
REDUCED_SIDE, FULL_SIDE = 1400, 10_000  # of a preview; browsers fail to decode much larger images
_POLL_SECONDS, _POLL_STEP_COUNT = 1, 10
_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, for SSH tunnels
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",  # keeps photos out of the browser's disk cache
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _require_same_origin(app: ASGIApp) -> ASGIApp:
    """Return `app` behind a check against DNS rebinding and requests from other sites' pages."""

    async def check_request(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        host = headers.get("host", "")
        is_allowed = _HOST_PATTERN.fullmatch(host) and headers.get("origin", f"http://{host}") == f"http://{host}"
        refusal = PlainTextResponse("the Host and Origin headers must be this server's, on 127.0.0.1 or localhost", 403)
        await (app if is_allowed else refusal)(scope, receive, send)

    return check_request


def _get_owner(request: Request) -> str:
    """Another site's page cannot send this header, as the server grants no CORS preflight."""
    if not (owner := request.headers.get("x-owner")):
        raise HTTPException(403, "the request needs an X-Owner header")
    return owner


def _describe_entry(entry: Entry) -> dict[str, Any]:
    draft = entry.draft  # first, as it is cleared after `restored` is set
    return {
        "id": entry.identifier,
        "name": entry.source.name,
        "outputName": get_output_name(entry.source.name),
        "state": "failed" if entry.error else "done" if entry.restored else "draft" if draft else "pending",
        "size": entry.size,
        "progress": entry.progress,
        "message": entry.error or entry.warning,
    }


def list_archive_names(names: list[str]) -> list[str]:
    """Put each repeat of a name in a numbered directory, as uploads from different directories may share one."""
    counts: collections.Counter[str] = collections.Counter()
    archive_names = []
    for name in names:
        counts[key := name.casefold()] += 1
        archive_names.append(name if counts[key] == 1 else f"{counts[key]}/{name}")
    return archive_names


def _encode_result(entry: Entry, pipeline: Pipeline) -> bytes:
    """Return the content that `adllie enhance` writes."""
    if entry.restored is None:
        raise UserError(entry.error or f"{entry.source.name} is not ready: wait until it has been processed")
    output = entry.source.with_name(get_output_name(entry.source.name))
    try:
        if can_copy_source(entry.source, output, entry.restored.photo, pipeline.options):
            return entry.source.read_bytes()
        return encode_photo(output, pipeline.render_photo(entry.restored))
    except UserError as error:
        raise UserError(entry.describe_error(error)) from None


class _Api:
    """Starlette runs the synchronous endpoints in threads. The locks bound memory to one preview and one download."""

    def __init__(self, library: Library) -> None:
        self._library, self._has_tone_mapping = library, library.engine.network.needs_tone_mapping
        self._preview: tuple[Restoration, int, Restoration] | None = None  # the latest source, max_side and reduction
        self._preview_lock, self._download_lock = threading.Lock(), threading.Lock()

    def _list_entries(self, request: Request) -> list[Entry]:
        return self._library.list_entries(_get_owner(request))

    def _describe_entries(self, request: Request) -> list[dict[str, Any]]:
        return list(map(_describe_entry, self._list_entries(request)))

    def _find_entry(self, request: Request) -> Entry:
        for entry in self._list_entries(request):
            if entry.identifier == request.path_params["identifier"]:
                return entry
        raise HTTPException(404, "this photo has been removed: add it again")

    def _create_pipeline(self, request: Request, reduced_from: Restoration | None = None) -> Pipeline:
        """As in `adllie enhance`, the reference of `lock_exposure` is the first readable photo."""
        names = request.query_params.keys() & {field.name for field in dataclasses.fields(EnhanceOptions)}
        try:
            values: dict[str, Any] = {name: float(request.query_params[name]) for name in names}
        except ValueError as error:
            raise UserError(f"every control must be a number: {error}") from None
        options, reference = EnhanceOptions(**values), None
        if options.lock_exposure:
            references = (entry.exposure_reference for entry in self._list_entries(request) if entry.preview_source)
            reference = next(references, None)
        elif reduced_from and reduced_from.input_gain == 1:  # a reference would replace any other gain
            # Averaging dims small highlights, which raises the automatic exposure, so that is measured at full size.
            noisy, restored = (to_unit_range(sample_pixels(pixels)) for pixels in reduced_from[1:3])
            reference = Photo(noisy + options.denoise * (restored - noisy), format=reduced_from.photo.format)
        return Pipeline(options, self._has_tone_mapping, self._library.engine.device, reference)

    async def get_state(self, request: Request) -> Response:
        """With `wait`, this is a long poll. Browsers throttle the timers of a hidden tab, but not its requests."""
        initial_photos = photos = self._describe_entries(request)
        for _ in range(_POLL_STEP_COUNT if "wait" in request.query_params else 0):
            await asyncio.sleep(_POLL_SECONDS / _POLL_STEP_COUNT)
            if (photos := self._describe_entries(request)) != initial_photos:
                break
        controls = [
            {"name": field.name, "default": field.default, **field.metadata}
            for field in dataclasses.fields(EnhanceOptions)
            if self._has_tone_mapping or not field.metadata["is_tone_control"]
        ]
        suffixes = [*SUFFIXES, *RAW_SUFFIXES, *VIDEO_SUFFIXES]
        return JSONResponse({"photos": photos, "controls": controls, "suffixes": suffixes})

    async def add_photo(self, request: Request) -> Response:
        owner, name = _get_owner(request), request.query_params.get("name", "")
        if "transfer-encoding" in request.headers:  # otherwise the server passes on no more than Content-Length
            raise HTTPException(411, "the request needs a Content-Length header")
        if Path(name).suffix.lower() in VIDEO_SUFFIXES:
            raise UserError("this page takes only photos: for a video, run `adllie enhance VIDEO -o DIR`")
        if (byte_count := int(request.headers.get("content-length", 0))) > MAX_UPLOAD_BYTES:
            raise UserError(f"the limit is {MAX_UPLOAD_BYTES / 1e9:g} GB for one file: use `adllie enhance`")
        with self._library.add_entry(owner, name, byte_count) as entry, entry.source.open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        return JSONResponse({"id": entry.identifier, "photos": self._describe_entries(request)})

    def remove_photo(self, request: Request) -> Response:
        self._library.remove_entry(self._find_entry(request))
        return JSONResponse({"photos": self._describe_entries(request)})

    def render_preview(self, request: Request) -> Response:
        if (source := self._find_entry(request).preview_source) is None:
            raise HTTPException(404, "this photo has no preview")
        max_side = FULL_SIDE if "full_size" in request.query_params else REDUCED_SIDE
        with self._preview_lock:
            if self._preview is None or self._preview[0] is not source or self._preview[1] != max_side:
                self._preview = source, max_side, reduce_restoration(source, max_side)
            photo = self._create_pipeline(request, source).render_photo(self._preview[2])
            subtype = "png" if photo.has_transparency else "jpeg"
            return Response(encode_photo(Path(f"preview.{subtype}"), photo), media_type=f"image/{subtype}")

    def render_result(self, request: Request) -> Response:
        with self._download_lock:
            content = _encode_result(self._find_entry(request), self._create_pipeline(request))
        return Response(content, media_type="application/octet-stream")

    def render_archive(self, request: Request) -> Response:
        """The archive is complete before the response starts, so that an error cannot leave a truncated download."""
        entries = [entry for entry in self._list_entries(request) if not entry.error]
        names = list_archive_names([get_output_name(entry.source.name) for entry in entries])
        pipeline = self._create_pipeline(request)

        def iterate_chunks() -> Iterator[bytes]:
            with tempfile.TemporaryFile(dir=self._library.directory) as file:
                with self._download_lock, zipfile.ZipFile(file, "w") as archive:
                    for entry, name in zip(entries, names, strict=True):
                        member = zipfile.ZipInfo(name, time.localtime()[:6])
                        member.external_attr = (stat.S_IFREG | 0o644) << 16  # by default, only the owner could read it
                        archive.writestr(member, _encode_result(entry, pipeline))
                file.seek(0)
                yield b""
                yield from iter(lambda: file.read(2**20), b"")

        next(chunks := iterate_chunks())
        return StreamingResponse(chunks, media_type="application/zip")


def _report_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)


def _build_app(library: Library) -> Starlette:
    api = _Api(library)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may say text/plain, which browsers do not run
    routes = [
        Route("/state", api.get_state),
        Route("/photos", api.add_photo, methods=["POST"]),
        Route("/photos/{identifier}", api.remove_photo, methods=["DELETE"]),
        Route("/photos/{identifier}/preview", api.render_preview),
        Route("/photos/{identifier}/result", api.render_result),
        Route("/archive", api.render_archive),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    handlers = dict.fromkeys((UserError, OSError, ClientDisconnect), _report_error)
    return Starlette(routes=routes, middleware=[Middleware(_require_same_origin)], exception_handlers=handlers)


def open_listener(port: int | None) -> socket.socket:
    """Listen on `port`. None is DEFAULT_PORT, or any free port if that is unavailable."""
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return open_listener(0)
        cause = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
        raise UserError(f"cannot listen on port {port}: {cause}; pass another --port, or omit it") from None


@contextlib.contextmanager
def run_server(library: Library, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve on `listener` in the yielded thread, so that the main thread keeps its signal handlers."""
    config = uvicorn.Config(
        _build_app(library),
        headers=list(_RESPONSE_HEADERS.items()),
        lifespan="off",
        log_level="error",
        proxy_headers=False,
        workers=1,
        ws="none",
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="adllie-ui-server", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # it would log each cancelled task
        server.should_exit = server.force_exit = True  # an open page always has a request in progress
        thread.join(timeout=2)
