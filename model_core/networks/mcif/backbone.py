"""The ResNet-Transformer backbone with its auxiliary CIFEM network and feature pyramid."""

from torch import Tensor, nn

from model_core.networks.layers import build_resnet_stages
from model_core.networks.mcif.bot import build_bot_stage
from model_core.networks.mcif.cifem import Cifem
from model_core.networks.mcif.pyramid import Pyramid
from model_core.networks.mcif.spec import McifSpec

STRIDES = (4, 8, 16, 32, 64)


class McifBackbone(nn.Module):
    """Maps images to pyramid levels P2 to P6. The image height and width must be multiples of 32."""

    def __init__(self, spec: McifSpec, channels: int, pretrained: bool) -> None:
        super().__init__()
        self.stem, stages, widths = build_resnet_stages(spec.resnet, channels, pretrained)
        if spec.bot:
            stages[3] = build_bot_stage(widths[3], spec.bot_width, widths[4], len(list(stages[3].children())))
        self.stages = nn.ModuleList(stages)
        self.cifems = nn.ModuleList(
            Cifem(widths[index], widths[index + 1], follows_cifem=index > 0) for index in range(4) if spec.cifem
        )
        self.pyramid = Pyramid(widths[1:], spec.pyramid_width, gated=spec.cif_fpn)

    def forward(self, images: Tensor) -> list[Tensor]:
        previous = enhanced = self.stem(images)
        enhancement = None
        outputs = []
        for index, stage in enumerate(self.stages):
            current = enhanced = stage(enhanced)
            if self.cifems:
                enhancement = self.cifems[index](previous, current, enhancement)
                enhanced = current + enhancement
            previous = current
            outputs.append(enhanced)
        return self.pyramid(outputs)
