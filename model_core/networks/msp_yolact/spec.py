"""Architecture hyperparameters of MSP-YOLACT. Field names are stored in runs and bundles."""

from pydantic import BaseModel, ConfigDict


class MspYolactSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    resnet: str  # timm model name
    mfm: bool = True
    sffm: bool = True
    mff: bool = True
    dhead: bool = True
    glfem: bool = True
    side_stages: int  # number of ResNet stages after the stem in the CT branch and in the PET branch
    pyramid_width: int
    prototypes: int
    anchor_sizes: tuple[tuple[int, ...], ...]  # in pixels, for P3 to P5
    anchor_ratios: tuple[float, ...]
    detections: int
