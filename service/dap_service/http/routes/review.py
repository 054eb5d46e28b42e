"""Routes of the review queue. Captured images are private, so each requires the write token."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError

from dap_serve.errors import InvalidInputError, format_validation_error
from dap_serve.review.listing import list_review_page
from dap_serve.schemas.review import FeedbackRequest, FeedbackResult, ReviewPage, ReviewQuery

from ..auth import Writer
from ..uploads import MB, create_upload_file, receive_body

MAX_FEEDBACK_BYTES = MB
PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_FEEDBACK_CONTENT = {"application/json": {"schema": FeedbackRequest.model_json_schema()}}

router = APIRouter(prefix="/v1")


@router.get("/review")
def list_review_groups(worker: Writer, query: Annotated[ReviewQuery, Query()]) -> ReviewPage:
    """The captured images in groups of similar ones, and the production accuracy."""
    page = list_review_page(worker.stack, worker.review_queue, worker.loader.get_current(), query)
    return page.model_copy(update={"capture": list(worker.settings.capture)})


@router.get("/review/images/{id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def get_review_image(worker: Writer, id: str) -> Response:
    """A captured image, at the model's input size."""
    return Response(worker.review_queue.read_image(id), media_type="image/jpeg", headers=PRIVATE_HEADERS)


@router.post("/feedback", openapi_extra={"requestBody": {"required": True, "content": _FEEDBACK_CONTENT}})
async def send_feedback(request: Request, worker: Writer) -> FeedbackResult:
    """Label captured images, replacing their earlier labels, or delete them permanently."""
    # Not a body parameter, which FastAPI would read without a limit and before the token is checked.
    parts = await receive_body(request, create_upload_file(request), MAX_FEEDBACK_BYTES)
    try:
        feedback = FeedbackRequest.model_validate_json(parts[0].read())
    except ValidationError as error:
        raise InvalidInputError(f"The JSON body is not valid: {format_validation_error(error)}.") from None
    return await asyncio.to_thread(worker.review_queue.apply_feedback, feedback)
