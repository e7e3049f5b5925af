"""Benchmark the review page in Chromium, without a GPU.

Usage: python -m benchmarks.page [STUDY.zip] [--opening [VENV ...]]

The default study is the phantom, with a CT of 600 × 512 × 512 voxels. The benchmark edits the study's first lesion.
With --opening, it only times opening the study, in this installation and in each virtual environment VENV.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.inputs import ChunkedBody, create_client, time_call, wait_for_seg
from model_core.imaging.geometry import Grid, Volume
from model_core.outputs.artifact_names import ARTIFACTS, RESULT, SEG
from model_core.phantom.chest import phantom
from model_core.phantom.study import study_instances
from service.temporary import TemporaryService
from tests.page.browsers import CHROMIUM, CHROMIUM_ARGUMENTS
from tests.page.page_queries import NEXT_FRAME_SCRIPT, wait_for_images
from tests.studies import ZIP_HEADERS, build_zip

VIEWPORTS = ({"width": 1366, "height": 768}, {"width": 2560, "height": 1440})
FRAME_COUNT, REPEATS, OPENING_REPEATS = 120, 5, 3
OCCASIONS = "for the first time", "again"
# Returns the seconds from navigation until the frame with the first lesion, and until all slices have loaded.
TIME_OPENING_SCRIPT = """async () => {
    const waitUntil = async (condition) => {
        do await new Promise(requestAnimationFrame);
        while (!condition());
        await new Promise(requestAnimationFrame);
        return performance.now() / 1000;
    };
    return [
        await waitUntil(() => document.querySelector("[data-name=Axial] .caption")),
        await waitUntil(() => !document.querySelector("progress[aria-label=Images]")),
    ];
}"""
# Dispatches one event per animation frame, as a browser does, and returns the total seconds.
TIME_FRAMES_SCRIPT = """async ([name, frames, x, y]) => {
    const view = document.querySelector("[data-name=Axial]");
    const started = performance.now();
    for (let frame = 0; frame < frames; frame++) {
        const around = { clientX: x + 40 * Math.sin(frame / 8), clientY: y + frame / 3, isPrimary: true };
        const deltaY = frame % 60 < 30 ? 100 : -100;
        view.dispatchEvent(new (name === "wheel" ? WheelEvent : PointerEvent)(name, { ...around, deltaY }));
        await new Promise(requestAnimationFrame);
    }
    return (performance.now() - started) / 1000;
}"""
# Returns the seconds from a key press until `selector`'s text matches `pattern` and the next frame is rendered.
TIME_KEY_RESPONSE_SCRIPT = """async ([key, ctrlKey, selector, pattern]) => {
    const started = performance.now();
    document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, ctrlKey, bubbles: true }));
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector(selector).textContent.match(pattern));
    await new Promise(requestAnimationFrame);
    return (performance.now() - started) / 1000;
}"""


def resample_nearest(volume: Volume, shape: tuple[int, int, int]) -> Volume:
    spacing_ratios = np.divide(volume.grid.shape, shape)
    nearest = np.ix_(
        *((np.arange(size) * ratio).astype(int) for size, ratio in zip(shape, spacing_ratios, strict=True))
    )
    return Volume(volume.voxels[nearest], Grid.from_affine(volume.grid.affine @ np.diag([*spacing_ratios, 1]), shape))


def build_large_phantom() -> bytes:
    ct, suv = phantom()
    return build_zip(study_instances(resample_nearest(ct, (600, 512, 512)), resample_nearest(suv, (140, 208, 208))))


def open_review(page: Page, url: str) -> None:
    page.goto(url)
    wait_for_images(page)
    page.evaluate(NEXT_FRAME_SCRIPT)


def measure_frame_rate(page: Page, event: str) -> str:
    """Return the frame rate and the CPU time per frame, which shows the headroom and depends less on machine load."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    cursor = page.locator("[data-name=Axial] .crosshair").bounding_box()
    x, y = cursor["x"] + cursor["width"] / 2, cursor["y"] + cursor["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    seconds = page.evaluate(TIME_FRAMES_SCRIPT, [event, FRAME_COUNT, x, y])
    page.mouse.up()
    task_duration = next(
        metric for metric in session.send("Performance.getMetrics")["metrics"] if metric["name"] == "TaskDuration"
    )
    session.detach()
    return (
        f"{FRAME_COUNT / seconds:.0f} frames a second, {1000 * task_duration['value'] / FRAME_COUNT:.1f} ms of CPU each"
    )


def time_previews(page: Page) -> list[float]:
    """Reject the first lesion, and return the durations of repeated seed segmentations at its position."""
    page.keyboard.press("n")  # next, then previous, moves the cursor back to the first lesion
    page.keyboard.press("p")
    page.keyboard.press("x")
    page.keyboard.press("a")
    times = []
    for _ in range(REPEATS + 1):
        times.append(
            page.evaluate(TIME_KEY_RESPONSE_SCRIPT, ["Enter", False, "[aria-label=Lesions]", r"added\s*SUVmax"])
        )
        page.keyboard.press("Control+z")
    page.keyboard.press("Control+y")
    return times


def time_saves(page: Page, http: httpx.Client, job: dict) -> dict[str, list[float]]:
    """Time each signing until the page confirms it, and until a worker has written its result and its SEG."""
    times = defaultdict(list)
    for revision in range(2, REPEATS + 3):
        page.keyboard.press("t")
        started = time.perf_counter()
        times["save"].append(
            page.evaluate(TIME_KEY_RESPONSE_SCRIPT, ["s", True, "footer", f"Revision {revision}. Signed"])
        )
        for name in ARTIFACTS:  # fetching all of them waits until the worker is idle
            http.get(job["links"][name]).raise_for_status()
            if name in (RESULT, SEG):
                times[f"save, until {name} is written"].append(time.perf_counter() - started)
    return times


def start_service(stack: ExitStack, virtual_environment: Path | None = None) -> httpx.Client:
    """Start a service without authentication, by default from this installation, and return its client."""
    service = TemporaryService(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "data", api_key=None)
    if virtual_environment:
        service.command = [str(virtual_environment / "bin" / "mcif")]
        service.environment.pop("PYTHONPATH", None)
    http = stack.enter_context(create_client(stack.enter_context(service)))
    del http.headers["Authorization"]
    return http


def analyse_study(http: httpx.Client, zip_bytes: bytes) -> dict:
    """Return the job of `zip_bytes`, once the worker has written all its artifacts."""
    response = http.post("/v1/jobs", content=ChunkedBody(zip_bytes), headers=ZIP_HEADERS)
    job = wait_for_seg(http, response.headers["Location"])
    for name in ARTIFACTS.keys() & job["links"].keys():
        http.get(job["links"][name]).raise_for_status()
    return job


def benchmark_opening(browser: Browser, clients: dict[str, httpx.Client], zip_bytes: bytes) -> None:
    """Open a new job twice, each time in a new browser context. The installations are interleaved."""
    times = defaultdict(list)
    for _ in range(OPENING_REPEATS):
        for name, http in clients.items():
            job = analyse_study(http, zip_bytes)
            for occasion in OCCASIONS:
                with browser.new_page(viewport=VIEWPORTS[0]) as page:
                    page.goto(str(http.base_url.join(f"/#{job['id']}")), wait_until="commit")
                    times[f"{name}, opening {occasion}"].append(page.evaluate(TIME_OPENING_SCRIPT))
            http.delete(job["links"]["self"]).raise_for_status()
    for label, rows in times.items():
        lesion_seconds, complete_seconds = np.median(rows, axis=0)
        print(f"{label}: first lesion shown in {lesion_seconds:.2f} s, all slices in {complete_seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", type=Path)
    parser.add_argument("--opening", nargs="*", type=Path, metavar="VENV")
    arguments = parser.parse_args()
    zip_bytes = arguments.study.read_bytes() if arguments.study else build_large_phantom()
    with ExitStack() as stack:
        http, playwright = start_service(stack), stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which(CHROMIUM), args=CHROMIUM_ARGUMENTS)
        if arguments.opening is not None:
            others = {str(path): start_service(stack, path) for path in arguments.opening}
            benchmark_opening(browser, {"this installation": http} | others, zip_bytes)
            return
        job = analyse_study(http, zip_bytes)
        url = str(http.base_url.join(f"/#{job['id']}"))
        for viewport, occasion in zip(VIEWPORTS, OCCASIONS, strict=True):
            for context in browser.contexts:
                context.close()
            page = browser.new_page(viewport=viewport)
            page.set_default_timeout(600_000)
            print(f"opening {occasion}: {time_call(lambda: open_review(page, url)):.2f} s")  # noqa: B023
            print(f"scrolling at {viewport['width']} pixels: {measure_frame_rate(page, 'wheel')}")
            page.keyboard.press("b")
            print(f"painting at {viewport['width']} pixels: {measure_frame_rate(page, 'pointermove')}")
            page.keyboard.press("Control+z")
        for name, (first, *later) in ({"preview": time_previews(page)} | time_saves(page, http, job)).items():
            print(f"{name}: {first:.2f} s at first, then {statistics.median(later):.2f} s")


if __name__ == "__main__":
    main()
