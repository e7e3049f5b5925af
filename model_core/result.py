"""The schema of result.json."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from model_core.options import AnatomicalModality, Region

Point = tuple[float, float, float]
NO_OFFSET: Point = (0.0, 0.0, 0.0)
Kind = Literal["tumour", "node", "metastasis"]
LesionOrigin = Literal["model", "reader", "edited"]
Site = Literal["lung", "other"]
Side = Literal["left", "right", "midline"]
BodyRegion = Literal["head", "neck", "chest", "abdomen", "pelvis", "limb"]
Physiological = Literal["brain", "myocardium", "urinary", "bowel", "marrow", "muscle", "brown_fat", "other"]
PeakMethod = Literal["fractional_voxels"]
PEAK_METHOD: PeakMethod = "fractional_voxels"
OVERLAP_WARNING_CODE = "lesions_overlap"
SPLIT_WARNING_CODE = "outline_parted"
LEAKED_WARNING_CODE = "outline_leaked"
UNCOVERED_WARNING_CODE = "lesion_not_covered"
OFFSET_WARNING_CODE = "pet_offset_applied"
OFFSET_UNCERTAIN_WARNING_CODE = "pet_offset_uncertain"
# The warnings that have `affects_suv` set, unless the code that raises one knows that its effect is smaller.
SUV_AFFECTING_WARNING_CODES = (
    "corrections_unstated", "injection_time_uncertain", "pet_misplaced", "scan_time_uncertain", "uneven_pet",
    "unusual_suv", "weight_uncertain", OFFSET_UNCERTAIN_WARNING_CODE,
)  # fmt: skip
MAX_INSIGNIFICANT_SUV_RATIO = 1.1
DEFAULT_MAX_NORMAL_SUV = 2.5
TABLE_HEADINGS = (
    "Lesion", "Side", "Score", "Volume mL", "Diameter mm", "SUVmax", "SUVpeak", "MTV 41% mL", "TLG 41% g", "Name",
)  # fmt: skip


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class AnalysisWarning(Record):
    """A condition that did not prevent the analysis but may affect how its result is interpreted."""

    code: str = Field(examples=["ct_only"])
    detail: str = Field(examples=["The analysis used CT alone, so there are no SUV measurements."])
    affects_suv: bool = Field(
        default_factory=lambda fields: fields.get("code") in SUV_AFFECTING_WARNING_CODES,
        description="Whether SUVs may be wrong by over 10%. This holds automatic delivery and withholds a response.",
    )


def is_significant_suv_ratio(ratio: float) -> bool:
    """Return whether two candidate SUVs in this `ratio` differ by enough to set `AnalysisWarning.affects_suv`."""
    return bool(max(ratio, 1 / ratio) > MAX_INSIGNIFICANT_SUV_RATIO)


Precision = Literal["float32", "float16", "int8"]


class ModelUsed(Record):
    name: str = Field(examples=["mcif-compact"])
    version: str
    sha256: str = Field(description="Checksum of the ONNX graph.")
    precision: Precision
    provider: str = Field(description="The ONNX Runtime execution provider.", examples=["CPUExecutionProvider"])


class SuvMethod(Record):
    """Parameters of the conversion from PET pixel values to SUVbw. Times are scanner local time, without a zone."""

    method: str = Field(description="The stored units and their decay correction.", examples=["BQML, START"])
    factor: float | None = Field(description="Factor from rescaled pixel values to SUVbw. Null if it varies by slice.")
    reference_time: str | None = Field(None, description="The time to which the injected dose is decay-corrected.")
    reference_source: str | None = Field(None, examples=["series time"])
    injection_time: str | None = None
    uptake_minutes: float | None = Field(None, description="Time from injection to the first acquisition.")
    patient_weight_kg: float | None = None
    injected_dose_bq: float | None = None
    half_life_s: float | None = None
    tracer: str | None = Field(None, examples=["FDG"])
    patient_height_m: float | None = None
    patient_sex: str | None = Field(None, examples=["F"])
    lean_mass_kg: float | None = Field(None, description="Null without the patient's weight, height and sex.")
    lean_mass_formula: str | None = Field(None, examples=["Janmahasatian"])
    peak_method: PeakMethod | None = Field(
        None, description="How suv_peak was computed. Null before release 0.3.0, whose sphere held whole voxels."
    )

    def to_sul(self, suv: float) -> float | None:
        """Convert SUVbw to SUL (SUV normalised to lean body mass). Return None if the lean mass is unknown."""
        if not (self.lean_mass_kg and self.patient_weight_kg):
            return None
        return round(suv * self.lean_mass_kg / self.patient_weight_kg, 4)


class SkippedSeries(Record):
    series_instance_uid: str
    modality: str
    description: str
    reason: str
    images: int | None = None
    sop_instance_uids: list[str] = Field([], description="The skipped images, if only part of the series was skipped.")


class PetAlignment(Record):
    """The evidence that the PET and the CT share their coordinates."""

    source: Literal["frame_of_reference", "images"] = Field(
        description="frame_of_reference: the headers state it. images: they do not, but the body and lungs match."
    )
    offset_mm: Point | None = Field(
        description="From the anatomy on the CT to that on the PET. Null if the images could not be matched."
    )


class StudyUsed(Record):
    """The study and series that were analysed. The UIDs are null for NIfTI input."""

    region: Region = Field("lungs", description="The region that was searched for lesions.")
    anatomy: AnatomicalModality = Field("CT", description="The modality on whose grid the masks lie.")
    patient_id: str | None = None
    accession_number: str | None = Field(None, description="The order's identifier in the RIS.")
    study_date: str | None = Field(None, examples=["2025-01-01"])
    study_instance_uid: str | None = None
    ct_series_uid: str | None = None
    pet_series_uid: str | None = None
    mr_series_uid: str | None = None
    ct_reconstruction: str | None = Field(None, examples=["SOFT, 3.75 mm"])
    pet_reconstruction: str | None = Field(None, examples=["OSEM, 3.27 mm"])
    pet_scanner: str | None = Field(None, description="Manufacturer and model of the PET scanner.")
    pet_alignment: PetAlignment | None = Field(None, description="Null without a PET, and before release 0.3.0.")
    suv: SuvMethod | None = None
    images_received: int | None = Field(None, description="Total of used, duplicate and skipped images.")
    images_used: int | None = None
    repeated_images: int | None = Field(None, description="Number of exact duplicates that were dropped.")
    skipped_series: list[SkippedSeries] = []
    ignored_files: int = Field(0, description="Number of files that are not DICOM instances.")

    @property
    def pet_offset_mm(self) -> Point:
        """The translation from the anatomy on the CT to that on the PET, or zero if it is unknown."""
        return (self.pet_alignment and self.pet_alignment.offset_mm) or NO_OFFSET


class Rle(Record):
    """A binary mask in COCO's compressed run-length encoding (RLE). Decode it with pycocotools.mask.decode."""

    size: tuple[int, int] = Field(description="Rows and columns.")
    counts: str


class MaskSlice(Record):
    """The 2D mask of a lesion in one slice."""

    slice_index: int = Field(ge=0, description="Zero-based: from feet to head for DICOM, in file order for NIfTI.")
    mask: Rle


class LesionSlice(MaskSlice):
    sop_instance_uid: str | None
    frame_number: int | None = Field(description="One-based frame number, for a multi-frame instance.")
    score: float | None
    box: tuple[int, int, int, int] = Field(description="Bounding box x0, y0, x1, y1 in pixels. x1, y1 are exclusive.")


class UptakeVolume(Record):
    """Metabolic tumour volume (MTV) and total lesion glycolysis (TLG) of a lesion at one SUV threshold."""

    rule: str = Field(examples=["41%", "suv2.5"])
    mtv_ml: float
    tlg: float = Field(description="mtv_ml multiplied by the mean SUV of that volume, in grams.")


class LesionGeometry(Record):
    """What a lesion keeps while its mask is unchanged. It may derive from a mask file on another grid than the CT's."""

    volume_ml: float
    centroid_mm: Point
    pet_slices: list[MaskSlice] | None = None  # None: build the metabolic mask again. Empty: the uptake is unknown


class Lesion(Record):
    """A measured lesion. Positions are DICOM patient coordinates (LPS) in mm.

    The uptake fields are null unless a PET covers the whole lesion.
    """

    id: int = Field(description="The SEG's segment number and the label map's value.", examples=[1])
    tracking_uid: str
    label: str = Field(description="The model's class, or the structure's name in a mask file.", examples=["tumor"])
    origin: LesionOrigin | None = Field(None, description="Source of the mask. edited: a model mask a reader changed.")
    kind: Kind | None = Field(None, description="Null until a reader classifies the lesion.")
    rule: str | None = Field(None, description="Threshold rule, if segmented from a seed point.", examples=["41%"])
    score: float | None = Field(description="Model confidence. Null for a lesion a reader added.", examples=[0.98])
    side: Literal["left", "right"] = Field(description="Side of the centroid relative to the patient's midline.")
    site: Site | None = Field(None, description="Whether the lesion is in a lung. Null if no lungs are in view.")
    image_number: int | None = Field(None, description="The CT's Instance Number, or frame number, at the key slice.")
    centroid_mm: Point = Field(examples=[(-62.0, 8.5, -71.2)])
    box_mm: tuple[float, float, float, float, float, float] = Field(description="Minimum x, y, z, then maximum.")
    volume_ml: float = Field(examples=[14.1])
    longest_diameter_mm: float = Field(description="Longest axial diameter, as in RECIST.", examples=[30.4])
    short_axis_mm: float | None = Field(
        None, description="Longest chord perpendicular to the longest diameter, in the same slice."
    )
    mean_hu: float | None = Field(None, description="Null for MR.")
    suv_max: float | None = Field(None, examples=[9.6])
    suv_max_mm: Point | None = Field(None, description="Centre of the PET voxel with the maximum SUV.")
    suv_mean: float | None = None
    suv_peak: float | None = Field(None, description="Highest mean SUV of a 1 mL sphere centred in the lesion.")
    sul_peak: float | None = Field(None, description="suv_peak normalised to lean body mass.")
    mtv_ml: float | None = Field(None, description="Volume above 41% of suv_max. 0 if suv_max is below 1.")
    tlg: float | None = Field(None, description="mtv_ml multiplied by the mean SUV of that volume, in grams.")
    uptake_volumes: list[UptakeVolume] = Field([], description="MTV and TLG at 41%, 50%, suv2.5 and suv4.")
    is_avid: bool | None = Field(None, description="Whether suv_max exceeds the liver's mean + 2 SD.")
    pet_offset_mm: Point | None = Field(None, description="From the mask on the CT to the uptake that was measured.")
    slices: list[LesionSlice]
    pet_slices: list[MaskSlice] = Field([], description="The metabolic mask, on the PET's slices.")

    def get_mask_offset(self) -> Point | None:
        """Return the offset with which to measure this lesion again, or None if it was measured where it was drawn."""
        return self.pet_offset_mm if self.origin != "reader" or self.pet_offset_mm != NO_OFFSET else None

    def get_geometry(self, is_same_pet: bool = True) -> LesionGeometry:
        """Return the geometry with which to measure this lesion again. The metabolic mask requires the same PET."""
        is_stored = bool(self.pet_slices) or self.suv_max is None  # releases before 0.3.0 stored no metabolic mask
        pet_slices = self.pet_slices if is_same_pet and is_stored else None
        return LesionGeometry(volume_ml=self.volume_ml, centroid_mm=self.centroid_mm, pet_slices=pet_slices)

    def format_table_row(self) -> tuple[str, ...]:
        sizes = self.score, self.volume_ml, self.longest_diameter_mm
        measurements = *sizes, self.suv_max, self.suv_peak, self.mtv_ml, self.tlg
        side = f"{self.side}, not lung" if self.site == "other" else self.side
        return str(self.id), side, *("-" if value is None else f"{value:.2f}" for value in measurements), self.label


def aggregate_known(aggregate: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """Apply `aggregate`, such as `sum` or `max`, to `values`. The result is unknown (None) if any value is."""
    known_values = []
    for value in values:
        if value is None:
            return None
        known_values.append(value)
    return round(aggregate(known_values), 4)


class Summary(Record):
    lesion_count: int
    total_volume_ml: float
    total_mtv_ml: float | None = Field(None, description="At 41% of suv_max. Null if any lesion's is unknown.")
    total_tlg: float | None = Field(description="At 41% of suv_max. Null if any lesion's is unknown.")

    @classmethod
    def from_lesions(cls, lesions: list[Lesion], has_pet: bool) -> Self:
        return cls(
            lesion_count=len(lesions),
            total_volume_ml=round(sum(lesion.volume_ml for lesion in lesions), 4),
            total_mtv_ml=aggregate_known(sum, (lesion.mtv_ml for lesion in lesions)) if has_pet else None,
            total_tlg=aggregate_known(sum, (lesion.tlg for lesion in lesions)) if has_pet else None,
        )


class ReferenceRegion(Record):
    """Uptake statistics of a region of normal tissue, used as a reference for lesion uptake."""

    centre_mm: Point
    suv_mean: float
    suv_sd: float
    sul_mean: float | None
    sul_sd: float | None
    placed_by: Literal["mcif", "reader"] = "mcif"


class Reference(Record):
    """PERCIST reference regions. A region is null without a PET, or if it cannot be located reliably."""

    liver: ReferenceRegion | None = Field(None, description="A sphere of 3 cm diameter in the right lobe.")
    blood_pool: ReferenceRegion | None = Field(None, description="A 1 × 2 cm cylinder in the descending aorta.")

    @property
    def max_normal_suv(self) -> float:
        """The SUV above which uptake is avid: mean + 2 SD of the liver, or else of the blood pool."""
        region = self.liver or self.blood_pool
        return region.suv_mean + 2 * region.suv_sd if region else DEFAULT_MAX_NORMAL_SUV


class Focus(Record):
    """A focus of high uptake outside all lesions, or all uptake of one physiological source."""

    suv_max: float
    suv_max_mm: Point
    volume_ml: float
    suv_peak: float | None = Field(None, description="Mean SUV of the 1 mL sphere centred on suv_max_mm.")
    sul_peak: float | None = Field(None, description="suv_peak normalised to lean body mass.")
    side: Side | None = Field(None, description="Side of suv_max_mm.")
    region: BodyRegion | None = Field(None, description="Region of suv_max_mm. Null if no lungs are in view.")
    image_number: int | None = Field(None, description="The CT's Instance Number, or frame number, at suv_max_mm.")
    physiological: Physiological | None = Field(None, description="The normal source. Null for an unexplained focus.")
    labelled_by: Literal["mcif", "reader"] | None = Field(None, description="Who decided `physiological`.")


class RevisionChanges(Record):
    """What a revision changed in its predecessor. The lists contain tracking UIDs."""

    added: list[str] = Field(description="Lesions that no earlier revision had.")
    restored: list[str] = Field(description="Rejected lesions that were accepted again.")
    edited: list[str] = Field(description="Lesions whose mask or PET offset was changed.")
    relabelled: list[str] = Field(description="Lesions whose kind was changed.")
    rejected: list[str] = Field(description="Lesions that were removed or merged into another.")
    liver_moved: bool
    relabelled_focus_count: int = Field(0, description="Number of foci whose label was set, changed or removed.")

    def format_counts(self) -> str:
        counts = [f"{len(uids)} {name}" for name, uids in self if isinstance(uids, list) and uids]
        if focus_count := self.relabelled_focus_count:
            counts.append(f"{focus_count} {'foci' if focus_count > 1 else 'focus'} relabelled")
        return ", ".join(counts + ["liver reference moved"] * self.liver_moved) or "no changes"


class Review(Record):
    """The author of a revision. `added`, `edited` and `rejected` are its differences from revision 1."""

    predecessor_uid: str = Field(description="The result_uid of the previous revision.")
    reviewer: str | None = Field(None, description="The person who signed it. Null for a device's edit.")
    device: str | None = Field(None, description="The sender that made it. A device's edit is not verified.")
    at: datetime | None = None
    comment: str | None = None
    added: list[str] = Field([], description="Tracking UIDs of lesions that are not in revision 1.")
    edited: list[str] = Field([], description="Tracking UIDs of lesions whose mask was changed.")
    rejected: list[str] = Field(description="Tracking UIDs of lesions that were removed or merged into another.")
    changes: RevisionChanges | None = Field(None, description="The author's own changes. Null before release 0.3.0.")


class Result(Record):
    schema_version: Literal[1] = 1
    result_uid: str = Field(description="Unique to each revision. The UIDs of the DICOM outputs are derived from it.")
    revision: int = 1
    review: Review | None = Field(None, description="Null for revision 1, which precedes any review.")
    created_at: datetime
    model: ModelUsed | None = Field(description="Null if the masks came from a mask file or seed points.")
    timings_ms: dict[str, float]
    warnings: list[AnalysisWarning]
    study: StudyUsed
    summary: Summary
    reference: Reference = Reference()
    lesions: list[Lesion] = Field(description="By descending score for a model, and in input order for a reader.")
    other_uptake: list[Focus] = Field(
        [], description="Unexplained foci, then physiological ones, each by descending suv_max. Not in the totals."
    )
    other_uptake_z_range_mm: tuple[float, float] | None = Field(
        None, description="The z range that was searched for foci. Null without a PET, and before release 0.3.0."
    )
    candidates: list[Lesion] = Field(
        [], description="Detections just below the score threshold. Excluded from the totals."
    )

    @property
    def is_signed(self) -> bool:
        """Whether a person, and not a device, made this revision."""
        return self.review is not None and self.review.device is None

    @property
    def is_reviewed(self) -> bool:
        """Whether a reader reviewed this revision or supplied its masks."""
        return self.is_signed if self.review else self.model is None

    @property
    def has_pet(self) -> bool:
        # Before release 0.3.0, NIfTI input could have no `study.suv`, and the totals were null only without a PET.
        return self.study.suv is not None or self.summary.total_tlg is not None

    def is_measured_on(self, study: StudyUsed) -> bool:
        """Return whether this result has a PET, and `study` uses that series. NIfTI files cannot be told apart."""
        return self.has_pet and self.study.pet_series_uid == study.pet_series_uid

    def format_headline(self) -> str:
        """Return a one-line summary such as "2 lesions found." or "1 lesion after review (1 rejected)."."""
        count, review = len(self.lesions), self.review
        lesions = f"{count} lesion{'s' * (count > 1)}" if count else "No lesion"
        if review is None:
            return f"{lesions} {'found' if self.model else 'measured'}."
        rejections = f" ({len(review.rejected)} rejected)" if review.rejected else ""
        return f"{lesions} after {'review' if self.is_signed else 'editing'}{rejections}."
