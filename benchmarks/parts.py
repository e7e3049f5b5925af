"""The parts of `benchmarks.study`. Each returns the timers to interleave and the ratios to report."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.encaps import get_frame

from benchmarks.generated_studies import build_whole_body_study, resample_ct_slices
from benchmarks.inputs import read_decompressed_instances, time_call
from benchmarks.submission import (
    AFTER_UPLOAD,
    ALL_ARTIFACTS,
    SubmissionTimer,
    create_benchmark_service,
    time_command,
    time_discarded_c_store,
)
from model_core.dicom.study import open_study
from model_core.imaging.geometry import Array, find_bounding_box
from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY
from model_core.inference.preprocessing import NetworkInput
from model_core.inference.runtime import Model
from model_core.inference.slice_inference import detect_in_slices
from model_core.options import Options
from model_core.scan import load_dicom_scan
from model_core.system.cores import map_in_parallel_chunks
from tests import studies

MIN_LUNG_AREA_MM2 = 1000
MASK_RCNN_SLICE_STRIDE = 10  # its time is the same for every slice, so a sample is timed and scaled
SLICE_COUNTS = 100, 1000
CODECS = {
    "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_decode),
    "JPEG 2000": (uid.JPEG2000Lossless, imagecodecs.jpeg2k_decode),
}
POST, OTHER_POST = "POST to SEG", "POST to SEG, other installation"

type Timer = Callable[[], float | dict[str, float]]  # seconds, or seconds by stage with the total under ""


@dataclass
class Comparison:
    timers: dict[str, Timer]
    ratios: list[tuple[str, str, str]] = field(default_factory=list)  # numerator, denominator and target
    format_remark: Callable[[], str] = str


@dataclass
class Workspace:
    """The inputs and services of the parts, each created on first use."""

    study: Path
    directory: Path
    other_environment: Path | None
    services: ExitStack

    @cached_property
    def instances(self) -> list:
        return read_decompressed_instances(self.study)

    @cached_property
    def zip_path(self) -> Path:
        return self.save_zip("decompressed", self.instances)

    @cached_property
    def whole_body_paths(self) -> tuple[Path, Path]:
        """The whole-body study as a zip and as a directory."""
        files = build_whole_body_study(read_decompressed_instances(self.study.with_name("lung-baseline.zip")))
        return self.save_zip("whole-body", files), studies.save_files(files, self.directory / "whole-body")

    @cached_property
    def sender(self) -> SubmissionTimer:
        return self._start_service("data", None)

    @cached_property
    def other_sender(self) -> SubmissionTimer | None:
        return self.other_environment and self._start_service("other-data", self.other_environment)

    @cached_property
    def lung_slices(self) -> tuple[NetworkInput, Array, Array]:
        """The network's input, the images of its slices through the lungs, and the corners of the lungs' box."""
        with open_study([self.zip_path], Options()) as study:
            scan = load_dicom_scan(study, "lungs", None)
        preprocessing, air = Model(BUNDLED_MODEL_DIRECTORY, "cpu").manifest.preprocessing, scan.lungs.aerated
        network_input = NetworkInput.from_volumes(scan.ct, scan.suv, scan.region, preprocessing)
        is_lung_slice = air.voxels.sum(axis=(1, 2), keepdims=True) * air.grid.pixel_mm.prod() > MIN_LUNG_AREA_MM2
        corners = air.grid.crop(find_bounding_box(air.voxels & is_lung_slice)).get_bounding_points()
        indices = range(len(network_input.has_pet))[network_input.grid.get_bounding_box(corners)[0]]
        return network_input, np.stack(list(map(network_input.build_image, indices))), corners

    def save_zip(self, name: str, files: list) -> Path:
        (path := self.directory / f"{name}.zip").write_bytes(studies.build_zip(files))
        return path

    def build_post_timers(self, zip_path: Path) -> dict[str, Timer]:
        """Return the timers of a POST by curl to this installation and, if there is one, to the other."""
        senders = {POST: self.sender, OTHER_POST: self.other_sender}
        return {name: partial(sender.time_curl, zip_path) for name, sender in senders.items() if sender}

    def _start_service(self, name: str, virtual_environment: Path | None) -> SubmissionTimer:
        service = create_benchmark_service(self.directory / name, virtual_environment)
        sender = SubmissionTimer(self.services.enter_context(service))
        sender.time_curl(self.zip_path)  # warm-up
        return sender


def compare_with_mask_rcnn(workspace: Workspace) -> Comparison:
    from benchmarks import baselines  # imports torch

    images = workspace.lung_slices[1]
    sample = images[::MASK_RCNN_SLICE_STRIDE]
    time_sample = baselines.build_mask_rcnn_timer(sample)
    timers = workspace.build_post_timers(workspace.zip_path) | {
        "stock Mask R-CNN": lambda: time_sample() * len(images) / len(sample),
        "cold mcif predict": partial(time_command, "predict", workspace.zip_path, "--out", workspace.directory / "out"),
    }
    ratios = [("stock Mask R-CNN", POST, "(target: at least 35)"), ("cold mcif predict", POST, "(target: at most 2)")]
    ratios += [("stock Mask R-CNN", OTHER_POST, "")] * (OTHER_POST in timers)
    remark = f"Mask R-CNN was timed on {len(sample)} of the {len(images)} lung slices, and scaled to all of them."
    return Comparison(timers, ratios, lambda: remark)


def compare_whole_body_clients(workspace: Workspace) -> Comparison:
    sender, (zip_path, directory) = workspace.sender, workspace.whole_body_paths
    timers = workspace.build_post_timers(zip_path) | {
        "Python example": partial(sender.time_python_example, zip_path),
        "mcif.Client": partial(sender.time_client, directory),
        "C-STORE": partial(sender.time_c_store, directory),
        "storescu alone, to a receiver that discards": partial(time_discarded_c_store, directory),
        "mcif submit": partial(sender.time_submit, directory),
    }
    ratios = [(name, POST, "(target: at most 1.3)") for name in ("Python example", "mcif.Client", "C-STORE")]
    ratios += [("mcif submit", POST, ""), ("mcif submit", f"{POST}: {ALL_ARTIFACTS}", "(target: at most 1.3)")]
    if OTHER_POST in timers:
        ratios.append((f"{POST}: {AFTER_UPLOAD}", f"{OTHER_POST}: {AFTER_UPLOAD}", "(target: at most 0.5)"))

    def format_remark() -> str:
        size = f"{len(list(directory.iterdir()))} files, {zip_path.stat().st_size / 1e6:.0f} MB"
        return f"{size}. The worker's peak so far is {sender.read_worker_peak_megabytes():.0f} MB (target: under 1500)."

    return Comparison(timers, ratios, format_remark)


def compare_page_opening(workspace: Workspace) -> Comparison:
    """Run the page's benchmark, which has its own services and rounds, on the whole-body study."""
    command = [sys.executable, "-m", "benchmarks.page", workspace.whole_body_paths[0], "--opening"]
    subprocess.run([*command, *filter(None, [workspace.other_environment])], check=True)
    return Comparison({})


def compare_slice_counts(workspace: Workspace) -> Comparison:
    zips = {
        f"{count} CT slices": workspace.save_zip(str(count), resample_ct_slices(workspace.instances, count))
        for count in SLICE_COUNTS
    }
    timers: dict[str, Timer] = {name: partial(workspace.sender.time_curl, path) for name, path in zips.items()}
    return Comparison(timers, [(*reversed(timers), "(target: at most 10)")])


def compare_protocols(workspace: Workspace) -> Comparison:
    """Time STOW-RS, C-STORE, and a POST with the CT in each codec beside the decoding of that CT alone on all cores."""
    sender, instances = workspace.sender, workspace.instances
    timers: dict[str, Timer] = {
        POST: partial(sender.time_curl, workspace.zip_path),
        "STOW-RS": partial(sender.time_stow, studies.build_multipart_related(instances)),
        "C-STORE": partial(sender.time_c_store, studies.save_files(instances, workspace.directory / "pushed")),
    }
    for name, (syntax, decode) in CODECS.items():
        copies = studies.copy_instances(instances)
        for instance in (ct := studies.filter_modality(copies, "CT")):
            instance.compress(syntax)
        frames = [get_frame(instance.PixelData, 0, number_of_frames=1) for instance in ct]
        timers[name] = partial(sender.time_curl, workspace.save_zip(syntax, copies))
        timers[f"{name}, decoding alone"] = partial(time_call, partial(map_in_parallel_chunks, decode, frames))
    return Comparison(timers, [(name, POST, "") for name in ("STOW-RS", "C-STORE", *CODECS)])


def compare_runtimes(workspace: Workspace) -> Comparison:
    from benchmarks import baselines

    (network_input, images, corners), model = workspace.lung_slices, Model(BUNDLED_MODEL_DIRECTORY, "cpu")
    run_inference = partial(detect_in_slices, network_input, model, model.manifest.thresholds.lesion)
    timers: dict[str, Timer] = {
        POST: partial(workspace.sender.time_curl, workspace.zip_path),
        "nnU-Net": baselines.build_nnunet_timer(np.ptp(corners, axis=0)[::-1]),
        "inference": partial(time_call, run_inference),
        "eager PyTorch": baselines.build_eager_timer(images),
        "plain ONNX": baselines.build_plain_onnx_timer(images),
    }
    ratios = [("nnU-Net", POST, ""), ("eager PyTorch", "inference", ""), ("plain ONNX", "inference", "")]
    return Comparison(timers, ratios)


PARTS = {
    "mask-rcnn": compare_with_mask_rcnn,
    "whole-body": compare_whole_body_clients,
    "page": compare_page_opening,
    "slices": compare_slice_counts,
    "protocols": compare_protocols,
    "runtimes": compare_runtimes,
}
DEFAULT_PARTS = "mask-rcnn", "whole-body", "page", "slices"
