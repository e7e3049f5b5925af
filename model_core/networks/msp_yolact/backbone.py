"""The MSP-YOLACT backbone: fused, CT and PET branches, a feature pyramid and the prototype masks."""

from torch import Tensor, nn
from torch.nn import functional

from model_core.networks.layers import build_conv_block, build_resnet_stages
from model_core.networks.msp_yolact.modules import Glfem, Mff, Mfm, Sffm
from model_core.networks.msp_yolact.spec import MspYolactSpec

STRIDES = (8, 16, 32)
PROTOTYPE_STRIDE = 4


class MspYolactBackbone(nn.Module):
    """Maps images, whose last channel is the PET, to pyramid levels P3 to P5 and the prototype masks."""

    def __init__(self, spec: MspYolactSpec, channels: int, pretrained: bool) -> None:
        super().__init__()
        self.fused, widths = _build_branch(spec.resnet, channels, 4, pretrained)
        self.ct, self.pet = (
            _build_branch(spec.resnet, channel_count, spec.side_stages, pretrained)[0]
            for channel_count in (channels - 1, 1)
        )
        self.mixers = nn.ModuleList(Mfm(widths[index], 4 * 2**index) for index in range(len(self.ct)) if spec.mfm)
        width = spec.pyramid_width
        self.laterals = nn.ModuleList(build_conv_block(stage_width, width, 1) for stage_width in widths)
        self.top = Mff(width) if spec.mff else nn.Identity()
        self.fusions = nn.ModuleList(Sffm(width) for _ in STRIDES[1:] if spec.sffm)
        self.outputs = nn.ModuleList(
            nn.Sequential(build_conv_block(width, width), Glfem(width, stride) if spec.glfem else nn.Identity())
            for stride in STRIDES
        )
        self.prototypes = nn.Sequential(
            build_conv_block(width, width // 2),
            build_conv_block(width // 2, width // 2),
            nn.Conv2d(width // 2, spec.prototypes, 1),
        )

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        fused, ct, pet, levels = images, images[:, :-1], images[:, -1:], []
        for index, (stage, lateral) in enumerate(zip(self.fused, self.laterals, strict=True)):
            fused = stage(fused)
            if index < len(self.ct):
                ct, pet = self.ct[index](ct), self.pet[index](pet)
                fused = self.mixers[index](fused, ct, pet) if self.mixers else fused + 0.1 * (ct + pet)
            levels.append(lateral(fused))
        levels[3] = self.top(levels[3])
        for index in (2, 1):
            upsampled = functional.interpolate(levels[index + 1], scale_factor=2.0)
            levels[index] = (
                self.fusions[index - 1](levels[index], upsampled) if self.fusions else levels[index] + upsampled
            )
        outputs = [output(level) for output, level in zip(self.outputs, levels[1:], strict=True)]
        return outputs, self.prototypes(levels[0] + functional.interpolate(outputs[0], scale_factor=2.0))


def _build_branch(name: str, channels: int, stage_count: int, pretrained: bool) -> tuple[nn.ModuleList, list[int]]:
    """Return one module per stride, from 4, and the stage widths. `stage_count=0` gives only the stem and a pool."""
    stem, stages, widths = build_resnet_stages(name, channels, pretrained)
    first_stage = stages[0] if stage_count else nn.MaxPool2d(3, 2, 1)
    return nn.ModuleList([nn.Sequential(stem, first_stage), *stages[1:stage_count]]), widths[1:]
