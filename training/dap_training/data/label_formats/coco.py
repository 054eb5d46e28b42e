"""COCO JSON. In a classification set, such as a Custom Vision export, the annotations have no box."""

from collections import defaultdict
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from dap_serve.errors import InvalidInputError, format_validation_error
from dap_training.data.label_formats.interface import Annotation, AnnotationSet, LabelFile


class CocoRecord(BaseModel, coerce_numbers_to_str=True):
    """Exporters write an id as a number or as a string."""


class Image(CocoRecord):
    id: str
    file_name: Annotated[str, Field(validation_alias=AliasChoices("file_name", "coco_url", "absolute_url"))]
    width: float | None = None
    height: float | None = None


class Category(CocoRecord):
    id: str
    name: str


class Instance(CocoRecord):
    image_id: str
    category_id: str
    bbox: list[float] | None = None
    segmentation: Any = None

    def is_region(self, image: Image) -> bool:
        """False for no box, an empty box, or a box around the whole image in pixels or fractions."""
        whole_image_boxes = ([0, 0, 0, 0], [0, 0, 1, 1], [0, 0, image.width, image.height])
        return self.bbox not in whole_image_boxes if self.bbox else bool(self.segmentation)


class Coco(BaseModel):
    images: list[Image]
    categories: list[Category] = []
    annotations: list[Instance] = []


def read_coco(file: LabelFile) -> AnnotationSet | None:
    if not (isinstance(file.document, dict) and {"images", "categories"} <= file.document.keys()):
        return None
    try:
        coco = Coco.model_validate(file.document)
    except ValidationError as error:
        raise InvalidInputError(
            f"{file.path} is not valid COCO JSON ({format_validation_error(error)})."
        ) from None
    names = {category.id: category.name.strip() for category in coco.categories}
    image_ids = {image.id for image in coco.images}
    if len(image_ids) < len(coco.images) or len(names) < len(coco.categories):
        raise InvalidInputError(f"{file.path} repeats an id in `images` or `categories`. Make each unique.")
    instances_by_image = defaultdict(list)
    for number, instance in enumerate(coco.annotations, 1):
        if instance.category_id not in names:
            raise InvalidInputError(
                f"{file.path}, annotation {number} has category_id {instance.category_id}, which is not in "
                "`categories`. Export it again."
            )
        instances_by_image[instance.image_id].append(instance)
    annotations = [
        Annotation(
            location=f"{file.path}, image id {image.id}",
            path=image.file_name.strip(),
            labels=tuple(
                dict.fromkeys(names[instance.category_id] for instance in instances_by_image[image.id])
            ),
            has_regions=any(instance.is_region(image) for instance in instances_by_image[image.id]),
        )
        for image in coco.images
    ]
    return AnnotationSet("COCO JSON", annotations)
