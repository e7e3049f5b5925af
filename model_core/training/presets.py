"""Presets: named combinations of an architecture, its preprocessing and its training hyperparameters."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from model_core.errors.training import UnknownModuleError, UnknownPresetError
from model_core.inference.bundle import Bundle
from model_core.inference.preprocessing import Preprocessing
from model_core.networks.cst.model import Cst
from model_core.networks.cst.spec import CstSpec
from model_core.networks.detector import Detector
from model_core.networks.mcif.model import McifMaskRcnn
from model_core.networks.mcif.spec import McifSpec
from model_core.networks.msp_yolact.model import MspYolact
from model_core.networks.msp_yolact.spec import MspYolactSpec

NetworkSpec = McifSpec | MspYolactSpec | CstSpec
NETWORKS: dict[type, Callable[..., Detector]] = {McifSpec: McifMaskRcnn, MspYolactSpec: MspYolact, CstSpec: Cst}


class Recipe(BaseModel):
    """Training hyperparameters. Field names are stored in run.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    optimizer: Literal["adamw", "sgd"]
    learning_rate: float
    fine_tuning_share: float = 1.0  # learning rate multiplier for fine-tuning
    min_fine_tuning_patients: int = 1  # fewer reduce the learning rate in proportion, and freeze batch norm
    weight_decay: float
    cosine_decay: bool
    batch_size: int  # summed over processes, for crops[0]; other crop sizes get a similar pixel count
    epochs: int  # training duration if neither steps nor minutes is given
    crops: tuple[tuple[int, int], ...]  # (rows, columns) sizes; consecutive batches cycle through them


class Preset(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    network: NetworkSpec
    preprocessing: Preprocessing
    recipe: Recipe

    def build_network(self, class_count: int, pretrained: bool = False) -> Detector:
        return NETWORKS[type(self.network)](self.network, self.preprocessing.channels, class_count, pretrained)

    @property
    def modules(self) -> list[str]:
        """The names of the optional network modules that are enabled."""
        return [name for name, value in self.network if value is True]

    def disable_modules(self, modules: list[str]) -> Self:
        if unknown := set(modules) - set(self.modules):
            raise UnknownModuleError(
                f"{self.name} has no module {min(unknown)}. Available modules: {', '.join(self.modules)}."
            )
        network = self.network.model_copy(update=dict.fromkeys(modules, False))
        return self.model_copy(update={"network": network})


COMPACT_RESNET, PAPER_RESNET = "resnet18.a1_in1k", "resnet50.a1_in1k"
COMPACT_PREPROCESSING, PAPER_PREPROCESSING = Preprocessing(pixel_mm=1.6, far_context_mm=15), Preprocessing(pixel_mm=1.0)
COMPACT_RECIPE = Recipe(
    optimizer="adamw",
    learning_rate=1e-3,
    fine_tuning_share=0.5,
    min_fine_tuning_patients=20,
    weight_decay=0.05,
    cosine_decay=True,
    batch_size=16,
    epochs=100,
    crops=(
        (128, 128),
        (96, 128),
        (96, 96),
        (160, 192),
        (128, 128),
        (96, 128),
        (128, 160),
        (64, 64),
        (192, 224),
        (96, 96),
    ),
)
MCIF_RECIPE = Recipe(
    optimizer="sgd",
    learning_rate=1e-4,
    weight_decay=1e-4,
    cosine_decay=False,
    batch_size=2,
    epochs=300,
    crops=((352, 352),),
)
YOLACT_RECIPE = MCIF_RECIPE.model_copy(
    update={"learning_rate": 1e-3, "weight_decay": 5e-4, "cosine_decay": True, "batch_size": 8}
)
DETR_RECIPE = MCIF_RECIPE.model_copy(update={"optimizer": "adamw"})

COMPACT_NETWORKS: dict[str, NetworkSpec] = {
    "mcif": McifSpec(
        resnet=COMPACT_RESNET,
        bot_width=128,
        pyramid_width=64,
        anchor_sizes=((8, 12), (18, 26), (36, 50), (70, 98), (136, 190)),
        anchor_ratios=(1.0,),
        roi_levels=1,
        box_head_width=256,
        mask_head_layers=(48, 48, 32),
        mask_sees_image=True,
        dense_loss=True,
        training_proposals=32,
        training_rois=24,
        proposals=16,
    ),
    "msp-yolact": MspYolactSpec(
        resnet=COMPACT_RESNET,
        side_stages=0,
        pyramid_width=64,
        prototypes=8,
        anchor_sizes=((12, 20), (32, 48), (72, 110)),
        anchor_ratios=(1.0,),
        detections=16,
    ),
    "cst": CstSpec(
        resnet=COMPACT_RESNET,
        resnet_stages=3,
        autoencoder_width=16,
        detector_width=96,
        detector_layers=(1, 2),
        queries=8,
        vit=None,
        segmenter_width=64,
        segmenter_layers=(1, 1),
    ),
}
PAPER_NETWORKS: dict[str, NetworkSpec] = {
    "mcif": McifSpec(
        resnet=PAPER_RESNET,
        bot_width=512,
        pyramid_width=256,
        anchor_sizes=((12,), (24,), (48,), (96,), (192,)),
        anchor_ratios=(0.5, 1.0, 2.0),
        roi_levels=4,
        box_head_width=1024,
        mask_head_layers=(256, 256, 256, 256),
        mask_sees_image=False,
        training_proposals=256,
        training_rois=128,
        proposals=64,
    ),
    "msp-yolact": MspYolactSpec(
        resnet=PAPER_RESNET,
        side_stages=3,
        pyramid_width=256,
        prototypes=32,
        anchor_sizes=((12, 24), (48, 68), (96, 192)),
        anchor_ratios=(0.5, 1.0, 2.0),
        detections=64,
    ),
    "cst": CstSpec(
        resnet=PAPER_RESNET,
        resnet_stages=4,
        autoencoder_width=64,
        detector_width=256,
        detector_layers=(6, 6),
        queries=32,
        vit="vit_small_patch16_224.augreg_in1k",
        segmenter_width=384,
        segmenter_layers=(12, 2),
    ),
}
PAPER_RECIPES = {"mcif": MCIF_RECIPE, "msp-yolact": YOLACT_RECIPE, "cst": DETR_RECIPE}

PRESETS = {
    preset.name: preset
    for family, recipe in PAPER_RECIPES.items()
    for preset in (
        Preset(
            name=f"{family}-compact",
            network=COMPACT_NETWORKS[family],
            preprocessing=COMPACT_PREPROCESSING,
            recipe=COMPACT_RECIPE,
        ),
        Preset(
            name=f"{family}-paper", network=PAPER_NETWORKS[family], preprocessing=PAPER_PREPROCESSING, recipe=recipe
        ),
    )
}


def read_bundle_preset(bundle_directory: Path) -> Preset:
    """Return a preset with the bundle's architecture and preprocessing, and the current recipe of its preset name."""
    manifest = Bundle.open(bundle_directory).manifest
    manifest_fields = {"network": manifest.architecture, "preprocessing": manifest.preprocessing}
    return Preset(name=manifest.preset, recipe=find_preset(manifest.preset).recipe, **manifest_fields)


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UnknownPresetError(f"There is no preset {name}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]
