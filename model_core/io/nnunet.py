"""The image channels that the dataset.json of an nnU-Net or Medical Segmentation Decathlon dataset declares."""

from collections.abc import Collection

from pydantic import AliasChoices, BaseModel, Field

from model_core.errors.training import InvalidDatasetError
from model_core.options import AnatomicalModality

DESCRIPTION_FILE = "dataset.json"
CT_NAMES, PET_NAMES = ("CT", "CTRES"), ("SUV", "SUVBW", "PET", "PT")  # in order of preference
MR_NAMES = ("MR", "MRI", "T1", "T2", "T1W", "T2W")
IGNORE_NAME = "IGNORE"  # nnU-Net's label name for unlabelled voxels; also accepted as the name of an unused channel


class ChannelDescription(BaseModel):
    channels: dict[int, str] = Field(validation_alias=AliasChoices("channel_names", "modality"))

    def select_channels(self) -> tuple[AnatomicalModality, int, int | None]:
        """Return the modality, its channel index and the PET channel index.

        Without a PET channel, a channel with an unknown name is an error, because it could be the PET.
        """
        ct, pet = self._find_channel(CT_NAMES), self._find_channel(PET_NAMES)
        if ct is None:
            if (mr := self._find_channel(MR_NAMES)) is None:
                raise InvalidDatasetError(
                    f"{DESCRIPTION_FILE} has no CT or MR channel. It has: {', '.join(self.channels.values())}."
                )
            return "MR", mr, None
        if pet is None and (unknown := self.channels.keys() - self._find_channels({*CT_NAMES, *MR_NAMES, IGNORE_NAME})):
            raise InvalidDatasetError(
                f"{DESCRIPTION_FILE} has the unknown channel {self._format_channels(sorted(unknown))}. "
                "Rename it to 'SUV' if it is the PET, or to 'ignore' to skip it."
            )
        return "CT", ct, pet

    def _find_channel(self, names: Collection[str]) -> int | None:
        if len(indices := self._find_channels(names)) > 1:
            raise InvalidDatasetError(
                f"{DESCRIPTION_FILE} has the channels {self._format_channels(indices)}, but only one per modality "
                "is supported. Rename the PET channel to 'SUV', and unused channels to 'ignore'."
            )
        return next(iter(indices), None)

    def _find_channels(self, names: Collection[str]) -> list[int]:
        return [index for index, name in self.channels.items() if name.strip().upper() in names]

    def _format_channels(self, indices: list[int]) -> str:
        return " and ".join(f"{index} ({self.channels[index]})" for index in indices)
