"""Architecture hyperparameters of CST. Field names are stored in runs and bundles."""

from pydantic import BaseModel, ConfigDict


class CstSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    resnet: str  # timm model name
    resnet_stages: int  # 3 gives the detector a stride of 16 pixels, and 4 a stride of 32
    slice_gate: bool = True
    autoencoder_width: int
    detector_width: int
    detector_layers: tuple[int, int]  # encoder layers, decoder layers
    queries: int
    vit: str | None  # timm model name; None uses the ResNet's stride-8 features as patches
    segmenter_width: int
    segmenter_layers: tuple[int, int]  # ViT layers, mask transformer layers
