"""A signed baseline is delivered to Orthanc and erased. The follow-up finds it there, and is compared with it."""

import pytest
from playwright.sync_api import expect

from model_core.dicom.uids import generate_uid
from tests import studies
from tests.pacs.orthanc import Orthanc
from tests.processes import Service, find_free_port, run_cli_checked, wait_until
from tests.python_api.follow_ups import make_follow_up
from workers.delivery.probes import probe_peer
from workers.settings import DicomWebSource, Settings, StowRsDestination

READER = "dr-reader"
RESTORED_FIELDS = ("tracking_uid", "kind", "origin", "rule", "volume_ml", "suv_max", "sul_peak", "mtv_ml")


@pytest.fixture
def orthanc(tmp_path):
    return Orthanc(tmp_path)


@pytest.fixture
def archive_service(orthanc, tmp_path):
    pacs = {"type": "c-store", "host": "127.0.0.1", "port": orthanc.dicom_port, "ae_title": "ORTHANC"}
    sources = {"pacs": {"url": orthanc.dicomweb_url, "roles": ["reader"]}}
    settings = {"destinations": {"pacs": pacs}, "sources": sources, "quiet_seconds": 2}
    with Service(tmp_path / "data", **settings) as service, orthanc.run(service.url, service.api_key, find_free_port()):
        yield service


def push_study(orthanc, service, instances):
    request = {"Resources": [orthanc.add_instances(instances)], "Synchronous": True}
    orthanc.http.post("/dicom-web/servers/mcif/stow", json=request).raise_for_status()
    return service.wait_for_job(service.find_jobs(instances)[0])


def test_follow_up_is_compared_with_signed_baseline_from_pacs(archive_service, orthanc, page):
    service = archive_service
    reader_key, sender_key = (
        run_cli_checked("keys", "add", name, "--role", role, "--data-dir", service.data_dir).strip()
        for name, role in ((READER, "reader"), ("ward", "sender"))
    )
    reader = service.create_client(reader_key)
    instances = studies.set_attributes(studies.make_slab_study(), PatientID="P 1", AccessionNumber="ORDER-1")
    baseline = push_study(orthanc, service, instances)
    (lesion,) = service.fetch(baseline, "result").json()["lesions"]
    added = {"tracking_uid": generate_uid(), "kind": "node", "slices": lesion["slices"][:2]}
    edited = {"tracking_uid": lesion["tracking_uid"], "kind": "tumour", "slices": lesion["slices"][2:]}
    for based_on, lesions in enumerate(([added], [added, edited]), start=1):
        review = {"based_on": based_on, "lesions": lesions, "comment": "Two parts", "deliver_to": ["pacs"]}
        reader.post(f"{baseline['links']['self']}/revisions", json=review).raise_for_status()
        wait_until(lambda: service.get_job(baseline)["deliveries"][-1]["state"] == "delivered")
    signed = service.fetch(baseline, "result").json()
    service.http.delete(baseline["links"]["self"]).raise_for_status()

    follow_up = push_study(
        orthanc, service, studies.set_attributes(make_follow_up(instances), AccessionNumber="ORDER-2")
    )
    page.add_init_script(f"sessionStorage.setItem('key', '{reader_key}')")
    page.goto(f"{service.url}/#{follow_up['id']}")
    page.get_by_role("button", name="Find earlier studies in pacs").click()
    expect(page.get_by_text(f"2 lesions, signed by {READER}.")).to_be_visible()

    (prior,) = reader.post(f"{follow_up['links']['self']}/priors", params={"source": "pacs"}).json()["jobs"]
    assert reader.get("/v1/jobs", params={"accession_number": "ORDER-1"}).json()["jobs"][0]["id"] == prior["id"]
    assert len(reader.get("/v1/jobs", params={"search": "order-"}).json()["jobs"]) == 2
    expect(page.locator(f"a[href*='{prior['id']}']")).to_be_visible()
    restored = service.fetch(prior, "result").json()
    for actual, expected in zip(restored["lesions"], signed["lesions"], strict=True):
        assert [actual[name] for name in RESTORED_FIELDS] == [expected[name] for name in RESTORED_FIELDS]
    assert (restored["review"]["reviewer"], restored["review"]["comment"]) == (READER, "Two parts")
    assert (restored["review"]["at"][:19], restored["warnings"]) == (signed["review"]["at"][:19], signed["warnings"])
    comparison = reader.get("/v1/comparisons", params={"baseline": prior["id"], "follow_up": follow_up["id"]}).text
    assert [item["tracking_uid"] in comparison for item in (added, edited)] == [True, True]

    assert reader.post(f"{prior['links']['self']}/priors", params={"source": "pacs"}).json() == {"jobs": []}
    assert service.create_client(sender_key).get("/v1/sources").json() == {"sources": []}
    for peer in (DicomWebSource(url=orthanc.dicomweb_url), StowRsDestination(type="stow-rs", url=orthanc.dicomweb_url)):
        assert probe_peer(Settings(), peer)
