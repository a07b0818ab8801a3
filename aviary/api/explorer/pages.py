"""The Explorer's static files. They hold no data, so they need no key."""

from hashlib import sha256
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

# With Trusted Types required and none allowed, the browser refuses to parse any string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def is_page(path: str) -> bool:
    """Return whether `path` is the Explorer's page or one of its static files."""
    return path in ("/", "/explorer", "/explorer/") or path.startswith("/explorer/static/")


def page_router() -> APIRouter:
    """Return the routes that serve the page and its static files from memory."""
    router = APIRouter(include_in_schema=False)
    folder = Path(__file__).with_name("static")
    # They are served by name alone, whatever their folder.
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.suffix in _TYPES}
    page = files.pop("index.html")

    # Every address in the page is relative, so that it works behind a proxy that adds a prefix.
    @router.api_route("/explorer", methods=["GET", "HEAD"])
    async def explorer(request: Request) -> Response:
        return _static_response(request, page, ".html")

    @router.api_route("/", methods=["GET", "HEAD"])
    async def root() -> Response:
        return RedirectResponse("explorer")

    @router.api_route("/explorer/", methods=["GET", "HEAD"])
    async def explorer_with_slash() -> Response:
        return RedirectResponse("../explorer")

    @router.api_route("/explorer/static/{name}", methods=["GET", "HEAD"])
    async def static_file(name: str, request: Request) -> Response:
        if name not in files:
            raise HTTPException(404)
        return _static_response(request, files[name], Path(name).suffix)

    return router


def _static_response(request: Request, content: bytes, suffix: str) -> Response:
    """Return a static file with its security headers and ETag, or 304 if the client has it."""
    headers = _HEADERS | {"etag": f'"{sha256(content).hexdigest()[:16]}"'}
    if headers["etag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[suffix])
