"""Compare the batched losses with torchvision's per-image losses on the same samples."""

import pytest
import torch
from torchvision.models.detection import roi_heads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou, roi_align

from model_core.networks.mcif import losses
from model_core.networks.mcif.model import ROI_CODER, RPN_CODER
from model_core.networks.mcif.roi_heads import align_rois_by_lookup
from model_core.networks.targets import IGNORED, Targets
from model_core.training.presets import PRESETS
from tests.training.datasets import make_targets

ROWS, COLUMNS = 64, 96
LESIONS = [[(1, (20, 10, 40, 30)), (2, (60, 30, 68, 39))], [], [(2, (4, 20, 50, 60))]]


@pytest.fixture(scope="module", params=["mcif-compact", "mcif-paper"])
def network(request):
    torch.manual_seed(0)
    preset = PRESETS[request.param]
    detector = preset.build_network(class_count=2).eval().requires_grad_(False)
    images = torch.randn(len(LESIONS), preset.preprocessing.channels, ROWS, COLUMNS)
    return detector, images, detector.backbone(images)


def make_approx_floats(loss_values):
    return pytest.approx([float(loss) for loss in loss_values], rel=1e-4)


def test_rpn_losses_match_torchvision(network):
    detector, _, levels = network
    targets = make_targets(LESIONS, ROWS, COLUMNS)
    logits, deltas, anchors = detector._run_rpn(levels)
    matches = losses.match_anchors(anchors, targets)
    actual = losses.compute_rpn_losses(logits, deltas, matches, matches.encode_regression_targets(RPN_CODER, targets))
    # A sample size above the anchor count selects every anchor.
    reference_rpn = RegionProposalNetwork(None, None, 0.6, 0.3, 10**6, 0.5, {}, {}, 0.6)
    per_image = [{"boxes": targets.get_lesions(image)[0]} for image in range(len(LESIONS))]
    labels, boxes = reference_rpn.assign_targets_to_anchors(list(anchors), per_image)
    regression_targets = reference_rpn.box_coder.encode(boxes, list(anchors))
    assert list(actual.values()) == make_approx_floats(
        reference_rpn.compute_loss(logits.flatten(), deltas.flatten(0, 1), labels, regression_targets)
    )


def test_roi_head_losses_match_torchvision(network):
    detector, images, levels = network
    targets, features = make_targets(LESIONS, ROWS, COLUMNS), detector._collect_roi_features(images, levels)
    torch.manual_seed(1)
    corners = torch.rand(len(LESIONS), 6, 2) * 40
    proposals = torch.cat([targets.boxes + torch.rand_like(targets.boxes), torch.cat([corners, corners + 7], 2)], 1)
    matches = losses.match_proposals(proposals, targets)
    actual = detector.compute_roi_losses(features, matches, targets)

    assign = roi_heads.RoIHeads(None, None, None, 0.5, 0.5, 24, 0.25, None, 0, 0.5, 1).assign_targets_to_proposals
    boxes, classes = zip(*map(targets.get_lesions, range(len(LESIONS))), strict=True)
    used_proposals = [tensor[is_used] for tensor, is_used in zip(proposals, matches.is_used, strict=True)]
    lesion_indices, labels = assign(used_proposals, boxes, classes)
    regression_targets = ROI_CODER.encode(
        [targets.boxes[image, indices] for image, indices in enumerate(lesion_indices)], used_proposals
    )
    class_loss, box_loss = roi_heads.fastrcnn_loss(
        *detector.roi_heads.predict_boxes(features, matches.select_rois(matches.is_used)), labels, regression_targets
    )
    positive_proposals, positive_lesion_indices = (
        [tensor[label > 0] for tensor, label in zip(tensors, labels, strict=True)]
        for tensors in (used_proposals, lesion_indices)
    )
    rois = matches.select_rois(matches.is_positive)
    logits = torch.stack(
        [detector.roi_heads.predict_masks(features, rois, torch.full([len(rois)], label)) for label in range(3)], 1
    )
    masks = [torch.stack([instances == 1, instances == 2]) for instances in targets.instances]
    mask_loss = roi_heads.maskrcnn_loss(logits, positive_proposals, masks, classes, positive_lesion_indices)
    assert len(rois) == 3
    assert list(actual.values()) == make_approx_floats((class_loss, box_loss, mask_loss))


def test_proposal_sampling_keeps_quarter_positives_and_top_ranked_negatives():
    targets = make_targets([[(1, (20, 10, 40, 30))]], ROWS, COLUMNS)
    negatives = torch.tensor([60.0, 0, 70, 10]) + torch.arange(40)[:, None] * torch.tensor([0, 1, 0, 1])
    proposals = torch.cat([negatives[None], targets.boxes.expand(-1, 10, -1)], 1)
    sample = losses.sample_proposals(losses.match_proposals(proposals, targets), 16)
    assert (sample.is_positive.sum(), sample.is_negative.sum()) == (4, 12)
    assert box_iou(sample.boxes[sample.is_positive], targets.boxes[0]).min() == 1
    assert sample.boxes[sample.is_negative][:, 1].max() < 28


def test_lookup_roi_align_matches_torchvision():
    torch.manual_seed(0)
    level, corners = torch.randn(3, 5, 16, 24), torch.rand(50, 2, 2) * torch.tensor([96, 64])
    rois = torch.cat([torch.randint(3, (50, 1)), corners.amin(1), corners.amax(1)], 1)
    torch.testing.assert_close(
        align_rois_by_lookup(level, rois, 7, 4), roi_align(level, rois, 7, 1 / 4, 1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", [name for name in PRESETS if name.endswith("compact")])
def test_ignored_pixels_contribute_no_loss(name):
    torch.manual_seed(0)
    detector = PRESETS[name].build_network(class_count=1)
    images = torch.randn(2, PRESETS[name].preprocessing.channels, ROWS, COLUMNS)
    background = make_targets([[], []], ROWS, COLUMNS)
    ignored = Targets(background.boxes, background.labels, torch.full_like(background.instances, IGNORED))
    with torch.no_grad():
        background_loss, ignored_loss = (
            sum(loss for loss_name, loss in detector(images, targets).items() if loss_name != "autoencoder")
            for targets in (background, ignored)
        )
    assert background_loss > 0.5
    assert ignored_loss == pytest.approx(0, abs=1e-6)


def test_only_boxes_covering_ignored_region_are_ignored():
    targets = make_targets([[]], ROWS, COLUMNS)
    targets.instances[0, 10:16, 50:56] = IGNORED
    boxes = torch.tensor([[[48.0, 8, 58, 18], [8, 48, 18, 58], [20, -10, 200, 60]]])
    assert targets.is_ignored(boxes).tolist() == [[True, False, False]]
