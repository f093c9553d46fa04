"""Serves the page with uvicorn. Gradio's `launch` is not used, as it may open other ports and public tunnels."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator

import gradio as gr
import uvicorn
from fastapi import FastAPI

from adllie.ui.library import Library
from adllie.ui.page import CSS, JS, Page
from adllie.ui.request_guard import RequestGuard

_FONTS = ["system-ui", "sans-serif"]  # some Gradio themes load their fonts from Google


def _build_app(library: Library) -> RequestGuard:
    app = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        Page(library).blocks,
        "/",
        theme=gr.themes.Default(font=_FONTS, font_mono=["monospace"], spacing_size="sm"),
        css=CSS,
        js=JS,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    return RequestGuard(app, library.storage)


@contextlib.contextmanager
def run_server(library: Library, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serve on `listener` in the yielded thread, so that the main thread keeps its signal handlers.

    `isolate_environment` must have been called before Gradio was imported.
    """
    config = uvicorn.Config(_build_app(library), log_level="error", workers=1, ws="none", proxy_headers=False)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="adllie-ui-server", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # it would log each cancelled task
        server.should_exit = server.force_exit = True  # an open page never closes its event stream
        thread.join(timeout=2)
