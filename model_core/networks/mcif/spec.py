"""Architecture hyperparameters of MCIF-Transformer Mask R-CNN. Field names are stored in runs and bundles."""

from pydantic import BaseModel, ConfigDict


class McifSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    resnet: str  # timm model name
    bot: bool = True
    cifem: bool = True
    cif_fpn: bool = True
    bot_width: int
    pyramid_width: int
    anchor_sizes: tuple[tuple[int, ...], ...]  # in pixels, for P2 to P6
    anchor_ratios: tuple[float, ...]
    roi_levels: int  # number of pyramid levels, starting at P2, that the RoI heads pool from
    box_head_width: int
    mask_head_layers: tuple[int, ...]
    mask_sees_image: bool  # also feed the input pixels to the mask head, for finer mask boundaries
    dense_loss: bool = False  # add an auxiliary per-pixel segmentation loss on P2
    training_proposals: int
    training_rois: int
    proposals: int
