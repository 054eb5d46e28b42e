"""Monitoring routes. They are async and never read object storage, so they respond while it stalls."""

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from ...jobs.runner import is_training_available
from ...metrics import render_metrics
from ..auth import Reader

router = APIRouter()


class Status(BaseModel):
    version: int = Field(description="The version that this worker uses.")
    load_error: str | None = Field(alias="fault", description="Why the stack's newest version is not usable.")
    provider: str | None
    precision: str | None
    writable: bool
    is_training_available: bool = Field(alias="can_teach")


@router.get("/v1/status")
async def get_status(worker: Reader) -> Status:
    """The version in use, its execution provider, and any load error."""
    loader = worker.loader
    snapshot = loader.snapshot if worker.stack.store.is_remote else await run_in_threadpool(loader.refresh)
    engine = loader.get_engine(snapshot.base) if snapshot else None
    return Status(
        version=snapshot.version if snapshot else 0,
        fault=loader.load_error,
        provider=engine.provider if engine else None,
        precision=engine.precision if engine else None,
        writable=worker.settings.token is not None,
        can_teach=is_training_available(),
    )


@router.get("/metrics", include_in_schema=False)
async def get_metrics(_: Reader) -> Response:
    return Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)
