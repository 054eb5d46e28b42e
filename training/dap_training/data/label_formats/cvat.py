"""CVAT for images 1.1 XML: a `tag` element labels its `image`; every other labelled child is a region."""

from defusedxml import DefusedXmlException, ElementTree

from dap_serve.errors import InvalidInputError
from dap_training.data.label_formats.interface import Annotation, AnnotationSet, LabelFile


def read_cvat(file: LabelFile) -> AnnotationSet | None:
    try:
        root = ElementTree.fromstring(file.content)
    except DefusedXmlException:
        raise InvalidInputError(
            f"{file.path} declares XML entities, which are not expanded. Remove its DOCTYPE."
        ) from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InvalidInputError(f"{file.path} is not valid XML ({error}). Export it again.") from None
    if root.tag != "annotations":
        return None
    if root.find("track") is not None:
        raise InvalidInputError(
            f"{file.path} has video tracks, which are detection labels. Export it as CVAT for images."
        )
    annotations = []
    for number, image in enumerate(root.iterfind("image"), 1):
        tags = image.findall("tag[@label]")
        elements = tags or image.findall("*[@label]")
        subset = image.get("subset", "")
        annotations.append(
            Annotation(
                location=f"{file.path}, image {number}",
                path=image.get("name", "").strip(),
                labels=tuple(dict.fromkeys(element.attrib["label"].strip() for element in elements)),
                split="" if subset == "default" or file.options.split_column == "" else subset,
                has_regions=bool(elements) and not tags,
            )
        )
    return AnnotationSet("CVAT XML", annotations)
