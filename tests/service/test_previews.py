import pytest

from model_core.phantom.chest import NODULES
from tests import studies
from tests.processes import wait_until
from workers.backend import Backend
from workers.jobs.erasure import erase_job
from workers.settings import Settings

CENTRE_MM = NODULES[0].centre_mm


def post_outline(service, job, **body):
    return service.http.post(f"{job['links']['self']}/outlines", json=body).json()


def get_mask_slices(lesion):
    return [{"slice_index": part["slice_index"], "mask": part["mask"]} for part in lesion["slices"]]


def count_mapped_scratch_files(service):
    paths = [mapping.path for mapping in service.get_child_process("api").memory_maps()]
    return sum("/scratch/" in path for path in paths)


def test_segmentation_omits_excluded_masks_and_reports_values_of_its_own_mask(service, phantom_job):
    slices = get_mask_slices(post_outline(service, phantom_job, at_mm=CENTRE_MM)["lesion"])
    lower, upper = slices[:3], slices[3:]
    redrawn = post_outline(service, phantom_job, slices=lower, rule="suv2.5", excluded=[upper])["lesion"]
    assert redrawn["slices"][-1]["slice_index"] <= upper[0]["slice_index"]
    measured = post_outline(service, phantom_job, slices=get_mask_slices(redrawn))["lesion"]
    assert all(measured[name] == redrawn[name] for name in ("volume_ml", "suv_max", "mtv_ml"))
    problem = post_outline(service, phantom_job, at_mm=CENTRE_MM, rule="suv2.5", excluded=[slices])
    assert (problem["code"], "part of lesion 1 already" in problem["detail"]) == ("nothing_to_outline", True)
    assert post_outline(service, phantom_job, slices=lower, excluded=[upper])["code"] == "invalid_option"


@pytest.mark.parametrize("is_same_process", [True, False])
def test_erasure_unmaps_previewed_images(service, is_same_process):
    job = service.analyse(studies.build_zip(studies.make_slab_study()))
    post_outline(service, job, at_mm=CENTRE_MM)
    assert post_outline(service, job, at_mm=(0, 0, 900))["code"] == "nothing_to_outline"
    expected_count = count_mapped_scratch_files(service) - 2
    if is_same_process:
        service.http.delete(job["links"]["self"]).raise_for_status()
        assert count_mapped_scratch_files(service) == expected_count
    else:
        redis_url = service.get_child_process("api").environ()["MCIF_REDIS_URL"]
        erase_job(Backend.open(Settings(data_dir=service.data_dir, redis_url=redis_url)), job["id"], "operator")
        wait_until(lambda: count_mapped_scratch_files(service) == expected_count)
