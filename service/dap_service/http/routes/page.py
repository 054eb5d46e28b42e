"""The page at /, which also hides BentoML's own and the tag manager that it loads."""

from pathlib import Path

from fastapi import APIRouter, Response

from dap_serve.errors import NotFoundError

FILES = {path.name: path for path in (Path(__file__).parents[2] / "page").iterdir()}
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def get_page() -> Response:
    return await get_page_file("index.html")


@router.get("/docs")
async def get_api_docs() -> Response:
    return await get_page_file("docs.html")


@router.get("/page/{name}")
async def get_page_file(name: str) -> Response:
    if name not in FILES:
        raise NotFoundError("The page has no such file.")
    # Not a FileResponse, which needs one of the threads that a stalled store can occupy.
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[FILES[name].suffix])
