"""The Open Inference Protocol (KServe v2) over REST, with Triton's binary tensor data extension."""

import struct
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Depends, Header, Path, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, NonNegativeInt
from pydantic_core import to_json

from dap_serve.errors import InvalidInputError, NotFoundError, UnavailableError
from dap_serve.schemas.predictions import Prediction

from ...worker import ClassifyOptions, Worker
from ..auth import Reader
from ..classification import (
    MAX_BODY_BYTES,
    MAX_IMAGES,
    JsonBody,
    classify_images,
    parse_json,
    receive_parts,
    require_predictions,
)
from ..openapi import describe_body
from ..uploads import Part

MODEL_NAME = "dap"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
LENGTH_PREFIX = struct.Struct("<I")  # precedes each element of a binary BYTES tensor

OutputName = Literal["label", "confidence", "task", "unknown"]
OUTPUT_DATATYPES = dict(zip(get_args(OutputName), ("BYTES", "FP32", "BYTES", "BOOL"), strict=True))
JsonLength = Annotated[int | None, Header(alias=JSON_LENGTH_HEADER, ge=0)]
Version = Annotated[int, Path(ge=1)]


class InputParameters(BaseModel, extra="forbid"):
    binary_data_size: NonNegativeInt | None = None
    content_type: Literal["base64"] | None = None


class Input(BaseModel, extra="forbid"):
    name: Literal["image"]
    datatype: Literal["BYTES"]
    shape: tuple[Annotated[int, Field(ge=1, le=MAX_IMAGES)]]
    parameters: InputParameters = InputParameters()
    data: Annotated[list[str], Field(max_length=MAX_IMAGES)] = []  # base64: JSON cannot hold raw bytes


class OutputParameters(BaseModel, extra="forbid"):
    binary_data: bool | None = None


class RequestedOutput(BaseModel, extra="forbid"):
    name: OutputName
    parameters: OutputParameters = OutputParameters()


class RequestParameters(BaseModel, extra="forbid"):
    binary_data_output: bool = False
    task: Annotated[str | None, Field(max_length=4096)] = None
    min_version: NonNegativeInt = 0
    capture: bool = True


class InferRequest(JsonBody):
    id: Annotated[str | None, Field(max_length=4096)] = None
    parameters: RequestParameters = RequestParameters()
    inputs: tuple[Input]
    outputs: Annotated[tuple[RequestedOutput, ...], Field(max_length=len(OUTPUT_DATATYPES))] = ()

    def take_base64_images(self) -> list[str]:
        images, self.inputs[0].data = self.inputs[0].data, []
        return images


async def _check_model_name(name: str) -> None:
    if name != MODEL_NAME:
        raise NotFoundError(f"There is no model {name!r}. This service has the model {MODEL_NAME!r}.")


router = APIRouter(tags=["Open Inference Protocol"])
_models = APIRouter(prefix="/v2/models/{name}", dependencies=[Depends(_check_model_name)])


@router.get("/v2/health/live")
async def check_liveness() -> Response:
    """Like /livez, it needs no token."""
    return JSONResponse({"live": True})


@router.get("/v2/health/ready")
async def check_readiness(request: Request) -> Response:
    """Like /readyz, it needs no token."""
    if not request.app.state.worker.is_ready:
        raise UnavailableError("No version of the stack loads. /v1/status has the cause.")
    return JSONResponse({"ready": True})


@router.get("/v2")
async def get_server_metadata(request: Request, _: Reader) -> dict[str, Any]:
    return {"name": request.app.title, "version": request.app.version, "extensions": ["binary_tensor_data"]}


@_models.get("")
async def get_model_metadata(worker: Reader) -> dict[str, Any]:
    """The model's tensors. `versions` holds the version in use."""
    return _describe_model((await worker.get_snapshot()).version)


@_models.get("/versions/{version}")
async def get_version_metadata(worker: Reader, version: Version) -> dict[str, Any]:
    return _describe_model((await worker.get_snapshot(version)).version)


@_models.get("/ready")
async def check_model_readiness(worker: Reader) -> dict[str, Any]:
    await worker.get_snapshot()
    return {"name": MODEL_NAME, "ready": True}


@_models.get("/versions/{version}/ready")
async def check_version_readiness(worker: Reader, version: Version) -> dict[str, Any]:
    await worker.get_snapshot(version)
    return {"name": MODEL_NAME, "ready": True}


@_models.post("/infer", openapi_extra=describe_body({"type": "object"}))
async def run_inference(request: Request, worker: Reader, json_length: JsonLength = None) -> Response:
    """Classify the input `image`, BYTES [N] of image files, with the newest version."""
    return await _run_inference(request, worker, json_length, None)


@_models.post("/versions/{version}/infer", openapi_extra=describe_body({"type": "object"}))
async def run_version_inference(
    request: Request, worker: Reader, version: Version, json_length: JsonLength = None
) -> Response:
    """Classify the input `image` with one version of the stack."""
    return await _run_inference(request, worker, json_length, version)


router.include_router(_models)


def _describe_model(version: int) -> dict[str, Any]:
    return {
        "name": MODEL_NAME,
        "versions": [str(version)],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in OUTPUT_DATATYPES.items()
        ],
    }


async def _run_inference(
    request: Request, worker: Worker, json_length: int | None, version: int | None
) -> Response:
    content, *_ = await receive_parts(request, worker, max_bytes=MAX_BODY_BYTES)
    json_length = content.size if json_length is None else json_length
    if json_length > content.size:
        raise InvalidInputError(
            f"{JSON_LENGTH_HEADER} is {json_length}, but the body has {content.size} bytes."
        )
    body, images = await parse_json(Part(content.file, size=json_length), InferRequest)
    tensor, binary_size = body.inputs[0], content.size - json_length
    if (expected_size := tensor.parameters.binary_data_size or 0) != binary_size:
        raise InvalidInputError(
            f"binary_data_size is {expected_size}, but {binary_size} bytes follow the JSON."
        )
    images += _split_bytes_tensor(Part(content.file, json_length, binary_size))
    if len(images) != tensor.shape[0]:
        raise InvalidInputError(f"shape is {list(tensor.shape)}, but the input has {len(images)} elements.")
    parameters = body.parameters
    options = ClassifyOptions(
        top=1,
        task=parameters.task,
        version=version,
        min_version=parameters.min_version,
        capture=parameters.capture,
    )
    version, results = await classify_images(request, worker, images, options)
    return _encode_response(body, version, require_predictions(results))


def _split_bytes_tensor(tensor: Part) -> list[Part]:
    elements: list[Part] = []
    offset, end = tensor.offset, tensor.offset + tensor.size
    while offset < end and len(elements) <= MAX_IMAGES:
        size = int.from_bytes(Part(tensor.file, offset, LENGTH_PREFIX.size).read(), "little")
        offset += LENGTH_PREFIX.size
        name = f"image[{len(elements)}]"
        if offset + size > end:
            raise InvalidInputError(f"The length prefix of {name}, {size}, exceeds binary_data_size.")
        elements.append(Part(tensor.file, offset, size, filename=name))
        offset += size
    return elements


def _encode_response(body: InferRequest, version: int, predictions: list[Prediction]) -> Response:
    outputs, binary_data = [], b""
    for requested in body.outputs or [RequestedOutput(name=name) for name in get_args(OutputName)]:
        datatype = OUTPUT_DATATYPES[requested.name]
        values = [getattr(prediction, requested.name) for prediction in predictions]
        output: dict[str, Any] = {"name": requested.name, "datatype": datatype, "shape": [len(values)]}
        is_binary = requested.parameters.binary_data
        if body.parameters.binary_data_output if is_binary is None else is_binary:
            data = _encode_tensor(datatype, values)
            output["parameters"], binary_data = {"binary_data_size": len(data)}, binary_data + data
        else:
            output["data"] = values
        outputs.append(output)
    fields = {"model_name": MODEL_NAME, "model_version": str(version), "outputs": outputs}
    header = to_json(fields | ({} if body.id is None else {"id": body.id}))
    if not binary_data:
        return Response(header, media_type="application/json")
    return Response(
        header + binary_data,
        headers={JSON_LENGTH_HEADER: str(len(header))},
        media_type="application/octet-stream",
    )


def _encode_tensor(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(LENGTH_PREFIX.pack(len(data)) + data for data in map(str.encode, values))
    return struct.pack(f"<{len(values)}{'f' if datatype == 'FP32' else '?'}", *values)
