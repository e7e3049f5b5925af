"""Readers for Labelme and COCO annotations of single-slice images."""

import base64
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from pycocotools import mask as coco_mask
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from model_core.errors.training import InvalidDatasetError
from model_core.imaging.geometry import Array, Grid, Volume
from model_core.training.datasets.cases import IGNORE_LABEL, Case, Dataset, DatasetOptions, LabelledScan
from model_core.training.datasets.json_files import read_json

SLICE_MM = 3.0
FULL_SATURATION_SUV = 10.0
MAX_GREY_CHROMA = 12  # out of 255: the maximum JPEG colour noise in a greyscale image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
# Label names that are not classes, from Labelme and nnU-Net.
RESERVED_LABELS = {"_background_": 0, "__ignore__": IGNORE_LABEL, "ignore": IGNORE_LABEL}

AnnotatedSize = tuple[int | None, int | None]  # image rows and columns according to the annotation file


class AnnotationModel(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)


class LabelmeShape(AnnotationModel):
    label: str = Field(min_length=1)
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None


class LabelmeFile(AnnotationModel):
    shapes: list[LabelmeShape]
    image_path: str = Field(alias="imagePath")
    image_data: str | None = Field(None, alias="imageData")
    rows: int | None = Field(None, alias="imageHeight")
    columns: int | None = Field(None, alias="imageWidth")

    def resolve_image_path(self, annotation_path: Path) -> Path:
        return annotation_path.parent / PureWindowsPath(self.image_path).as_posix()


class CocoImage(AnnotationModel):
    id: int | str = Field(union_mode="left_to_right")
    file_name: str
    height: int | None = None
    width: int | None = None


class CocoAnnotation(AnnotationModel):
    image_id: int | str = Field(union_mode="left_to_right")
    category_id: int
    segmentation: list[list[FiniteFloat]] | dict[str, Any] = []


class CocoCategory(AnnotationModel):
    id: int
    name: str = Field(min_length=1)


class CocoFile(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]

    @model_validator(mode="after")
    def _validate_ids(self) -> Self:
        """Require each annotation to reference exactly one image and exactly one category."""
        for field, entries in (("image_id", self.images), ("category_id", self.categories)):
            id_counts = Counter(entry.id for entry in entries)
            for annotation in self.annotations:
                if id_counts[referenced_id := getattr(annotation, field)] != 1:
                    raise ValueError(
                        f"an annotation has the {field} {referenced_id}, "
                        f"which is listed {id_counts[referenced_id]} times (expected once)"
                    )
        return self

    def group_segmentations(self) -> dict[int | str, list[tuple[str, Any]]]:
        """Return the (category name, segmentation) pairs by image ID."""
        names, segmentations = {category.id: category.name for category in self.categories}, defaultdict(list)
        for annotation in self.annotations:
            segmentations[annotation.image_id].append((names[annotation.category_id], annotation.segmentation))
        return segmentations


def read_labelme(directory: Path, files: list[Path], options: DatasetOptions) -> Dataset:
    names, annotated_stems = set(), set()
    for path in files:  # a file can embed its image, so parsed files are not kept in memory
        file = read_json(path, LabelmeFile)
        names |= {shape.label for shape in file.shapes}
        annotated_stems |= {file.resolve_image_path(path).stem, path.stem}
    classes, label_map = _assign_labels(names)

    def read_case(path: Path) -> LabelledScan:
        file = read_json(path, LabelmeFile)
        draw_labels = partial(_draw_labelme, file.shapes, label_map)
        return _read_scan(
            file.image_data or file.resolve_image_path(path), (file.rows, file.columns), draw_labels, options
        )

    cases = tuple(_build_case(path.relative_to(directory), partial(read_case, path), options) for path in files)
    return Dataset(
        directory.resolve().name,
        classes,
        cases,
        exclusion_notes=_describe_unannotated_images(directory, annotated_stems),
    )


def read_coco(directory: Path, files: list[Path], options: DatasetOptions) -> Dataset:
    images = []
    for file in (read_json(path, CocoFile) for path in files):
        segmentations = file.group_segmentations()
        images += [
            (Path(PureWindowsPath(entry.file_name).as_posix()), entry, segmentations[entry.id]) for entry in file.images
        ]
    classes, label_map = _assign_labels(name for *_, shapes in images for name, _ in shapes)
    listing_counts, paths_by_name = Counter(name for name, *_ in images), defaultdict(list)
    for path in sorted(directory.rglob("*")):
        paths_by_name[path.name].append(path)

    def read_case(name: Path, image: CocoImage, shapes: list[tuple[str, Any]]) -> LabelledScan:
        if listing_counts[name] > 1:
            raise InvalidDatasetError(f"The COCO files list this image {listing_counts[name]} times, expected once.")
        same_name_paths = paths_by_name[name.name]
        matches = [path for path in same_name_paths if path.parts[-len(name.parts) :] == name.parts] or same_name_paths
        if len(matches) != 1:
            raise InvalidDatasetError(f"The directory has {len(matches)} images with this file name, expected 1.")
        return _read_scan(matches[0], (image.height, image.width), partial(_draw_coco, shapes, label_map), options)

    cases = tuple(_build_case(entry[0], partial(read_case, *entry), options) for entry in images)
    exclusion_notes = _describe_unannotated_images(directory, {name.stem for name in listing_counts})
    return Dataset(directory.resolve().name, classes, cases, exclusion_notes=exclusion_notes)


def _assign_labels(names: Iterable[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and a map from each annotation name to its label value.

    Names that differ only in letter case, whitespace or Unicode normalization are one class.
    """
    keys = {name: " ".join(normalize("NFKC", name).casefold().replace("\0", " ").split()) for name in names}
    # The last spelling in sort order names the class, which prefers lower case.
    names_by_key = {keys[name]: normalize("NFC", name) for name in sorted(keys) if keys[name] not in RESERVED_LABELS}
    classes = tuple(sorted(names_by_key.values()))
    if len(classes) >= IGNORE_LABEL:
        raise InvalidDatasetError(
            f"The annotations have {len(classes)} different names, but the limit is {IGNORE_LABEL - 1}. "
            "Use one name per class."
        )
    labels_by_key = RESERVED_LABELS | {key: classes.index(name) + 1 for key, name in names_by_key.items()}
    return classes, {name: labels_by_key[key] for name, key in keys.items()}


def _describe_unannotated_images(directory: Path, annotated_stems: set[str]) -> tuple[str, ...]:
    image_paths = (path for path in sorted(directory.rglob("[!.]*")) if path.suffix.lower() in IMAGE_SUFFIXES)
    unannotated = [path.relative_to(directory) for path in image_paths if path.stem not in annotated_stems]
    if not unannotated:
        return ()
    return (f"{len(unannotated)} of the images are not in any annotation file, such as {unannotated[0]}.",)


def _build_case(path: Path, read_case: Callable[[], LabelledScan], options: DatasetOptions) -> Case:
    """The default patient ID is the parent directory's name or, if that is generic, the p07 of p07_112.png."""
    name = path.with_suffix("").as_posix()
    slice_name_match = re.fullmatch(r"(.*\d.*)[-_ ](z|slice)?_?\d+", path.stem)
    is_in_patient_directory = path.parent.name and not re.fullmatch(
        r"(?i)(jpeg)?images|img|annotations|data|(train|val|test)\w*", path.parent.name
    )
    patient = path.parent.name if is_in_patient_directory else slice_name_match and slice_name_match.group(1)
    return Case(name, options.match_patient(name) or patient or None, read_case)


def _read_scan(
    source: Path | str, annotated_size: AnnotatedSize, draw_labels: Callable[[int, int], Array], options: DatasetOptions
) -> LabelledScan:
    """Read an image from `source`, a path or a Base64 string, and rasterize its labels with `draw_labels`."""
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(base64.b64decode(source))) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError("the image has more than 8 bits per channel, so its HU window is unknown")
            rgb = np.asarray(ImageOps.exif_transpose(image).convert("RGB"), np.float32)
        if all(annotated_size) and annotated_size != rgb.shape[:2]:
            raise ValueError(
                f"the annotations were drawn on {annotated_size} rows and columns, but the image has {rgb.shape[:2]}"
            )
        labels = draw_labels(*rgb.shape[:2])
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise InvalidDatasetError(f"The image or its annotations cannot be read: {error}.") from error
    pixel_mm = options.image_width_mm / rgb.shape[1]
    grid = Grid(
        np.zeros((1, 3)), np.array([0, pixel_mm, 0]), np.array([pixel_mm, 0, 0]), rgb.shape[0], rgb.shape[1], SLICE_MM
    )
    # In a fused PET/CT image, the grey component is the CT and the chroma is the PET.
    grey, chroma = rgb.min(axis=2), np.ptp(rgb, axis=2)
    hu = np.interp(grey, (0, 255), options.window_hu).astype(np.float32)
    suv = Volume(chroma[None] * (FULL_SATURATION_SUV / 255), grid) if chroma.max() > MAX_GREY_CHROMA else None
    return LabelledScan(Volume(hu[None], grid), suv, Volume(labels[None], grid))


def _validate_points(coordinates: list[Any], rows: int, columns: int) -> Array:
    """Return (n, 2) x and y points. Raise ValueError if any is far outside the image or all appear normalized."""
    points, size = np.reshape(coordinates, (-1, 2)), np.array([columns, rows])
    if (np.abs(points - size / 2) > size * 0.75).any() or (points <= 1).all():
        raise ValueError(f"a shape's points are not pixel coordinates in a {columns} × {rows} image")
    return points


def _draw_labelme(shapes: list[LabelmeShape], label_map: dict[str, int], rows: int, columns: int) -> Array:
    labels = Image.new("L", (columns, rows))
    draw = ImageDraw.Draw(labels)
    for shape in shapes:
        label, points = label_map[shape.label], _validate_points(shape.points, rows, columns)
        if shape.shape_type in (None, "polygon") and len(points) >= 3:
            draw.polygon(shape.points, label)
        elif shape.shape_type == "rectangle":
            draw.rectangle([*points.min(axis=0), *points.max(axis=0)], label)
        elif shape.shape_type == "circle" and len(points) == 2:
            draw.circle(shape.points[0], float(np.linalg.norm(points[1] - points[0])), label)
        else:
            raise ValueError(f"a {shape.shape_type} with {len(points)} points does not enclose an area")
    return np.asarray(labels)


def _draw_coco(shapes: list[tuple[str, Any]], label_map: dict[str, int], rows: int, columns: int) -> Array:
    labels = np.zeros((rows, columns), np.uint8)
    for name, segmentation in shapes:
        if isinstance(segmentation, list):
            if not segmentation or min(map(len, segmentation)) < 6:
                raise ValueError("an annotation has no segmentation, or a polygon with fewer than 3 points")
            polygons = [_validate_points(polygon, rows, columns).ravel().tolist() for polygon in segmentation]
            rle = coco_mask.merge(coco_mask.frPyObjects(polygons, rows, columns))
        elif segmentation.get("size") != [rows, columns] or "counts" not in segmentation:
            raise ValueError(
                f"an RLE mask needs counts and the size {[rows, columns]}, got the size {segmentation.get('size')}"
            )
        else:
            rle = (
                coco_mask.frPyObjects(segmentation, rows, columns)
                if isinstance(segmentation["counts"], list)
                else segmentation
            )
        labels[coco_mask.decode(rle) > 0] = label_map[name]
    return labels
