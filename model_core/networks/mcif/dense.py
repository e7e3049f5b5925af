"""An auxiliary segmentation head for training. It supervises every pixel, where the RoI heads sample a few boxes."""

from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.detector import MixedPrecision
from model_core.networks.mcif.backbone import STRIDES
from model_core.networks.targets import IGNORED, Targets

WIDTH = 32
INITIAL_LOGIT = -4.0  # a low prior, because few pixels are lesion pixels
CROSS_ENTROPY_WEIGHT = 5.0
DICE_SMOOTHING_PIXELS = 20


class DenseHead(nn.Module):
    def __init__(self, pyramid_width: int) -> None:
        super().__init__()
        output_convolution = nn.Conv2d(WIDTH, STRIDES[0] ** 2, 1)
        nn.init.constant_(output_convolution.get_parameter("bias"), INITIAL_LOGIT)
        self.layers = MixedPrecision(
            nn.Sequential(
                nn.Conv2d(pyramid_width, WIDTH, 3, padding=1),
                nn.ReLU(),
                output_convolution,
                nn.PixelShuffle(STRIDES[0]),
            )
        )

    def forward(self, p2: Tensor, targets: Targets) -> dict[str, Tensor]:
        logits = self.layers(p2)[:, 0]
        loss_weights = (targets.instances != IGNORED).float()
        target_mask, probabilities = (targets.instances > 0) * loss_weights, logits.sigmoid() * loss_weights
        double_intersection, total_area = (
            (2 * probabilities * target_mask).sum((1, 2)),
            (probabilities + target_mask).sum((1, 2)),
        )
        dice = (double_intersection + DICE_SMOOTHING_PIXELS) / (total_area + DICE_SMOOTHING_PIXELS)
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, target_mask, loss_weights)
        return {"dense": CROSS_ENTROPY_WEIGHT * cross_entropy + 1 - dice.mean()}
