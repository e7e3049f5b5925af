// The response fields that the page reads. Each interface is named after its schema's title in /openapi.json.

import type { Point } from "../imaging/vectors.js";

export type Kind = "tumour" | "node" | "metastasis";

export interface AnalysisWarning {
  code: string;
  detail: string;
}

export interface Caller {
  name: string;
  display_name: string;
  role: string;
  login: string | null;
  permissions: ("read" | "read_all" | "submit" | "edit" | "sign" | "deliver" | "erase" | "administer")[];
}

export interface Options {
  model: string | null;
  score_threshold: number | null;
  region: "lungs" | "all" | null;
  ct_series_uid: string | null;
  pet_series_uid: string | null;
  use_pet: boolean;
  patient_weight_kg: number | null;
  patient_height_m: number | null;
  patient_sex: string | null;
}

export interface StudyLabel {
  patient_id: string;
  accession_number: string;
  date: string;
  description: string;
}

export interface SeriesLabel {
  series_instance_uid: string;
  modality: string;
  description: string;
  images: number;
  is_usable: boolean;
}

export interface RevisionChanges {
  added: string[];
  restored: string[];
  edited: string[];
  relabelled: string[];
  rejected: string[];
  liver_moved: boolean;
  relabelled_focus_count: number;
}

export interface ReviewedLesion {
  tracking_uid: string;
  kind: Kind | null;
  rule: string | null;
  slices: MaskSlice[] | null;
  pet_offset_mm: Point | null;
}

export interface RejectedLesions {
  lesions: ReviewedLesion[];
}

export interface RevisionFacts {
  changes: RevisionChanges | null;
  number: number;
  created_at: string;
  lesion_count: number;
  added: string[];
  edited: string[];
  rejected: string[];
  reviewer: string | null;
  device: string | null;
  comment: string | null;
}

export interface Delivery {
  destination: string;
  revision: number;
  state: "pending" | "held" | "delivered" | "failed" | "skipped";
  detail: string | null;
}

export interface Job {
  id: string;
  name: string;
  status: "queued" | "running" | "succeeded" | "failed" | "cancelled";
  stage: string;
  progress: number;
  error: AnalysisWarning | null;
  waiting_for: AnalysisWarning | null;
  options: Options;
  rerun_of: string | null;
  restored_from: string | null;
  study_instance_uid: string | null;
  study: StudyLabel | null;
  series: SeriesLabel[];
  lesion_count: number | null;
  warnings: string[];
  reviewed: boolean;
  revisions: RevisionFacts[];
  deliveries: Delivery[];
  created_at: string;
  finished_at: string | null;
  expires_at: string | null;
  links: Record<string, string>;
}

export interface JobPage {
  jobs: Job[];
  next: string | null;
}

export interface Rle {
  size: [number, number];
  counts: string;
}

export interface MaskSlice {
  slice_index: number;
  mask: Rle;
}

export interface UptakeVolume {
  rule: string;
  mtv_ml: number;
  tlg: number;
}

export interface Lesion {
  id: number;
  tracking_uid: string;
  kind: Kind | null;
  rule: string | null;
  score: number | null;
  side: "left" | "right";
  site: "lung" | "other" | null;
  image_number: number | null;
  centroid_mm: Point;
  volume_ml: number;
  longest_diameter_mm: number;
  short_axis_mm: number | null;
  mean_hu: number | null;
  suv_max: number | null;
  suv_max_mm: Point | null;
  suv_mean: number | null;
  suv_peak: number | null;
  sul_peak: number | null;
  mtv_ml: number | null;
  tlg: number | null;
  uptake_volumes: UptakeVolume[];
  is_avid: boolean | null;
  pet_offset_mm: Point | null;
  pet_slices: MaskSlice[];
  slices: MaskSlice[];
}

export interface ReferenceRegion {
  centre_mm: Point;
  suv_mean: number;
  suv_sd: number;
  sul_mean: number | null;
  placed_by: "mcif" | "reader";
}

export interface Reference {
  liver: ReferenceRegion | null;
  blood_pool: ReferenceRegion | null;
}

export type Physiological = "brain" | "myocardium" | "urinary" | "bowel" | "marrow" | "muscle" | "brown_fat" | "other";

export interface FocusLabel {
  suv_max_mm: Point;
  physiological: Physiological | null;
}

export interface Focus {
  suv_max: number;
  suv_max_mm: Point;
  volume_ml: number;
  suv_peak: number | null;
  sul_peak: number | null;
  side: "left" | "right" | "midline" | null;
  region: "head" | "neck" | "chest" | "abdomen" | "pelvis" | "limb" | null;
  image_number: number | null;
  physiological: Physiological | null;
  labelled_by: "mcif" | "reader" | null;
}

export interface SuvMethod {
  method: string;
  uptake_minutes: number | null;
  patient_weight_kg: number | null;
  lean_mass_kg: number | null;
}

export interface SkippedSeries {
  modality: string;
  description: string;
  reason: string;
}

export interface PetAlignment {
  source: "frame_of_reference" | "images";
  offset_mm: Point | null;
}

export interface StudyUsed {
  pet_alignment: PetAlignment | null;
  anatomy: "CT" | "MR";
  ct_series_uid: string | null;
  pet_series_uid: string | null;
  mr_series_uid: string | null;
  ct_reconstruction: string | null;
  pet_reconstruction: string | null;
  suv: SuvMethod | null;
  skipped_series: SkippedSeries[];
}

export interface ModelUsed {
  name: string;
  version: string;
}

export interface Result {
  revision: number;
  model: ModelUsed | null;
  warnings: AnalysisWarning[];
  study: StudyUsed;
  reference: Reference;
  lesions: Lesion[];
  other_uptake: Focus[];
  candidates: Lesion[];
}

export interface OutlineView {
  lesion: Lesion;
  warnings: AnalysisWarning[];
}

export interface LesionCompared {
  id: number;
  centroid_mm: Point;
  volume_ml: number;
  longest_diameter_mm: number;
  suv_max: number | null;
  sul_peak: number | null;
}

export interface LesionPair {
  baseline: LesionCompared;
  follow_up: LesionCompared;
  change_percent: Record<"volume_ml" | "longest_diameter_mm" | "suv_max" | "sul_peak", number | null>;
}

export interface Unpaired extends LesionCompared {
  is_in_view: boolean;
  is_unsegmented: boolean;
}

export interface Alignment {
  baseline_to_follow_up: number[][];
  follow_up_to_baseline: number[][];
}

export interface NewFocus {
  number: number | null;
  suv_max: number;
  suv_max_mm: Point;
  side: Focus["side"];
  region: Focus["region"];
  image_number: number | null;
  site_suv_peak: number | null;
}

export interface Percist {
  response: "CMR" | "PMR" | "SMD" | "PMD" | null;
  reason: string;
  sul_peak_change_percent: number | null;
  is_reviewed: boolean;
  caveats: AnalysisWarning[];
  new_foci: NewFocus[];
}

export interface Comparison {
  alignment: Alignment;
  pairs: LesionPair[];
  new: Unpaired[];
  gone: Unpaired[];
  percist: Percist;
}

export interface TimelineStudy {
  input_index: number;
  sul_peak: number | null;
  percist: Percist;
  alignment: Alignment | null;
  nadir_index: number | null;
  nadir_change_percent: number | null;
}

export interface LesionObservation {
  status: "measured" | "not_segmented" | "absent" | "not_covered";
  position_mm: Point;
  sul_peak: number | null;
  lesion: LesionCompared | null;
}

export interface TrackedLesion {
  id: number;
  observations: LesionObservation[];
}

export interface Timeline {
  studies: TimelineStudy[];
  lesions: TrackedLesion[];
}
