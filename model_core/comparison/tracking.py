"""Track lesions through the registered studies of one patient."""

from dataclasses import dataclass, field

import numpy as np

from model_core.comparison.matching import PositionedLesion, assign_lesions, list_positioned_lesions
from model_core.comparison.registration import RigidTransform
from model_core.comparison.schemas import LesionCompared
from model_core.comparison.timeline_schemas import LesionObservation, ObservationStatus
from model_core.comparison.timepoint import Timepoint


@dataclass
class Track:
    """One lesion's appearances by study index, in the baseline's coordinates."""

    appearances: dict[int, PositionedLesion] = field(default_factory=dict)

    def get_nearest_appearance(self, study_index: int) -> PositionedLesion:
        """Return the latest appearance up to `study_index`, or else the first one."""
        earlier_indices = (index for index in self.appearances if index <= study_index)
        return self.appearances[max(earlier_indices, default=min(self.appearances))]

    def observe(self, study_index: int, timepoint: Timepoint, from_baseline: RigidTransform) -> LesionObservation:
        appearance = self.get_nearest_appearance(study_index)
        if study_index in self.appearances:
            lesion = appearance.lesion
            return LesionObservation(
                status="measured",
                position_mm=lesion.centroid_mm,
                sul_peak=None if lesion in timepoint.uncovered_lesions else lesion.sul_peak,
                lesion=LesionCompared.model_validate(dict(lesion)),
            )
        points, result = from_baseline(appearance.points), timepoint.result
        suv_peak = timepoint.estimate_suv_peak(points)
        status: ObservationStatus = "absent" if timepoint.is_in_view(points) else "not_covered"
        if suv_peak is not None and suv_peak > result.reference.max_normal_suv:
            status = "not_segmented"
        return LesionObservation(
            status=status,
            position_mm=np.round(from_baseline(appearance.centroid_mm), 1).tolist(),
            sul_peak=result.study.suv.to_sul(suv_peak) if result.study.suv and suv_peak is not None else None,
        )


def extend_tracks(tracks: list[Track], study_index: int, timepoint: Timepoint, to_baseline: RigidTransform) -> None:
    """Add each lesion of `timepoint` to the track whose latest appearance it matches, or else to a new track."""
    lesions = list_positioned_lesions(timepoint, to_baseline)
    assignments = assign_lesions([track.get_nearest_appearance(study_index) for track in tracks], lesions)
    track_indices = {lesion_index: track_index for track_index, lesion_index in assignments}
    for lesion_index, lesion in enumerate(lesions):
        if lesion_index in track_indices:
            tracks[track_indices[lesion_index]].appearances[study_index] = lesion
        else:
            tracks.append(Track({study_index: lesion}))
