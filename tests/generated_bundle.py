"""A small deterministic bundle, so that tests of the service do not depend on what the shipped weights find.

Its graph has no learned parameter. It marks soft tissue that has lung within 32 mm in all four in-plane directions.
"""

import onnx

from model_core.inference.bundle import FLOAT32_GRAPH_FILE, WEIGHTS_FILE, Manifest, compute_checksums, write_manifest

BUNDLE_NAME = "test-detector"

# Channel 1 of `images` is the CT slice, with -1000 to 400 HU scaled to -1.5 to 1.5. Pixels are 1.6 mm wide.
GRAPH_TEXT = """
<ir_version: 10, opset_import: ["": 20, "test": 1]>
detector (float[batch, channels, rows, columns] images, float min_score)
    => (int64[n] image_indices, float[n, 4] boxes, float[n] scores, int64[n] labels, float[n, rows, columns] masks)
<int64[1] ct_channel = {1}, int64[1] second_axis = {1}, int64[3] image_axes = {1, 2, 3},
 int64[4] box_order = {0, 0, 3, 2}, float[4] box_scale = {0, 0, 1, 1}, float[4] half_pixel = {0.5, 0.5, 0.5, 0.5},
 int64 zero = {0}, int64 one = {1}, float min_fraction = {0}, float max_fraction = {1}, float solid_fraction = {0.5},
 float lung_value = {-1.136}, float tissue_contrast = {1.854}, float lung_tolerance = {0.2},
 float min_detection_score = {0.85}, float score_range = {0.14}, float half_score_area = {40}>
{
    ct = Gather <axis = 1> (images, ct_channel)
    contrast = Sub(ct, lung_value)
    unclipped_fraction = Div(contrast, tissue_contrast)
    tissue_fraction = Clip(unclipped_fraction, min_fraction, max_fraction)

    # Erosion by 3 x 3 pixels removes vessels from the tissue, and the skin's partial volume from the lung.
    is_tissue = Greater(tissue_fraction, solid_fraction)
    deviation = Abs(contrast)
    is_lung = Less(deviation, lung_tolerance)
    tissue = test.Erode(is_tissue)
    lung = test.Erode(is_lung)

    lung_above = MaxPool <kernel_shape = [21, 1], pads = [20, 0, 0, 0]> (lung)
    lung_below = MaxPool <kernel_shape = [21, 1], pads = [0, 0, 20, 0]> (lung)
    lung_left = MaxPool <kernel_shape = [1, 21], pads = [0, 20, 0, 0]> (lung)
    lung_right = MaxPool <kernel_shape = [1, 21], pads = [0, 0, 0, 20]> (lung)
    core = Min(tissue, lung_above, lung_below, lung_left, lung_right)
    dilated_core = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (core)
    probabilities = Mul(dilated_core, tissue_fraction)
    masks = Squeeze(probabilities, second_axis)

    # One detection for each image, whose box is the whole image. Its score rises with its area, and is 0 without one.
    area = ReduceSum <keepdims = 0> (core, image_axes)
    saturated_area = Add(area, half_score_area)
    saturation = Div(area, saturated_area)
    score_increment = Mul(saturation, score_range)
    positive_scores = Add(min_detection_score, score_increment)
    has_area = Sign(area)
    scores = Mul(positive_scores, has_area)

    shape = Shape(images)
    batch_size = Gather(shape, zero)
    image_indices = Range(zero, batch_size, one)
    batch_shape = Shape(scores)
    labels = Expand(one, batch_shape)
    sizes = Gather(shape, box_order)
    float_sizes = Cast <to = 1> (sizes)
    corners = Mul(float_sizes, box_scale)
    box = Sub(corners, half_pixel)
    box_shape = Shape(box)
    boxes_shape = Concat <axis = 0> (batch_shape, box_shape)
    boxes = Expand(box, boxes_shape)
}

<domain: "test", opset_import: ["": 20]>
Erode (mask) => (eroded)
{
    inverse = Not(mask)
    float_inverse = Cast <to = 1> (inverse)
    dilated_inverse = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (float_inverse)
    ones = Constant <value_float = 1.0> ()
    eroded = Sub(ones, dilated_inverse)
}
"""


def write_test_bundle(models_directory):
    (directory := models_directory / BUNDLE_NAME).mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(GRAPH_TEXT), directory / FLOAT32_GRAPH_FILE)
    (directory / WEIGHTS_FILE).touch()
    manifest = Manifest(
        name=BUNDLE_NAME,
        version="1",
        preset="none",
        architecture={},
        classes=["tumor"],
        region="lungs",
        preprocessing={"pixel_mm": 1.6},
        thresholds={"lesion": 0.8, "mask": 0.5, "smallest_mm": 5.5},
        training={
            "datasets": [],
            "fold": None,
            "patients": 0,
            "steps": 0,
            "samples": 0,
            "seed": 0,
            "started_from": "nothing",
            "real_pet": False,
        },
        checksums=compute_checksums(directory, [FLOAT32_GRAPH_FILE]),
    )
    write_manifest(directory, manifest)
    return directory
