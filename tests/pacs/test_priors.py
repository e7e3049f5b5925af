"""The search for earlier studies returns only this patient's, whatever the source's matching rules."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from model_core.dicom.study import open_study
from model_core.errors.cohorts import DifferentPatientsError
from model_core.options import Options
from tests import studies
from tests.pacs.fakes import serve_http_peer
from workers.delivery.priors import select_prior_studies
from workers.delivery.qido import MODALITIES_IN_STUDY, TEXT_TAGS, StudyMatch, search_studies
from workers.delivery.transfer import PeerError
from workers.jobs.receiver import read_patient_qualifiers
from workers.jobs.record import PatientQualifiers, StudyLabel
from workers.settings import DicomWebSource, Settings

CURRENT = StudyLabel(patient_id="P*", date="20250601", description="")


def encode_match(uid, modalities=("CT", "PT"), **texts):
    texts = {"uid": uid, "patient_id": "P*", "date": "20250101"} | texts
    return {TEXT_TAGS[name]: {"Value": [text]} for name, text in texts.items()} | {
        MODALITIES_IN_STUDY: {"Value": list(modalities)}
    }


def select_uids(*matches, **qualifiers):
    matches = list(map(StudyMatch.from_json, matches))
    return [match.uid for match in select_prior_studies(matches, CURRENT, "current", PatientQualifiers(**qualifiers))]


@pytest.mark.parametrize("name", ["birth_date", "patient_id_issuer"])
def test_other_patient_is_excluded_if_source_lacks_current_study(name):
    prior = encode_match("prior", **{name: "19500101"})
    assert select_uids(prior, **{name: "19600101"}) == []
    assert select_uids(prior, **{name: "19500101"}) == ["prior"]


def test_only_earlier_pet_ct_studies_of_the_patient_are_selected():
    assert select_uids(
        encode_match("current", date="20250601", time="1200", birth_date="19500101", patient_id_issuer="HERE"),
        encode_match("same morning", date="20250601", time="0800"),
        encode_match("same afternoon", date="20250601", time="1600"),
        encode_match("later", date="20250701"),
        encode_match("no date", date=None),
        encode_match("baseline", ["CT\\PT\\SR"], birth_date="19500101"),
        encode_match("modalities omitted", [], date="20250201"),
        encode_match("CT only", ["CT"]),
        encode_match("wildcard match", patient_id="P1"),
        encode_match("other letter case", patient_id="p*"),
        encode_match("other birth date", birth_date="19600101"),
        encode_match("other issuer", patient_id_issuer="THERE"),
    ) == ["baseline", "modalities omitted", "same morning"]


def test_patient_qualifiers_are_read_from_study(tmp_path):
    instances = studies.set_attributes(studies.make_slab_study(), PatientBirthDate="19500101", IssuerOfPatientID="HERE")
    with open_study([studies.save_files(instances, tmp_path)], Options()) as study:
        qualifiers = read_patient_qualifiers(study.series[0].first_frame.instance)
    assert qualifiers == PatientQualifiers(patient_id_issuer="HERE", birth_date="19500101")


def test_two_patients_with_one_id_are_rejected():
    with pytest.raises(DifferentPatientsError):
        select_uids(encode_match("1", birth_date="19500101"), encode_match("2", birth_date="19600101"))


@pytest.mark.parametrize(("supports_offset", "expected_count"), [(True, 5), (False, 2)])
def test_search_reads_every_page_and_escapes_its_keys(supports_offset, expected_count):
    def respond(request):
        query = parse_qs(urlsplit(request.path).query)
        offset = int(query.get("offset", [0])[0]) * supports_offset
        page = [encode_match(str(number)) for number in range(5)][offset : offset + 2]
        return (200, "application/dicom+json", json.dumps(page).encode()) if page else (204, "", b"")

    with serve_http_peer(respond) as (url, requests):
        matches = search_studies(Settings(), DicomWebSource(url=f"{url}?site=a"), {"PatientID": "A &b=+"})
    assert len(matches) == expected_count
    assert requests[0].path.startswith("/dicom-web/studies?site=a&PatientID=A%20%26b%3D%2B&")


@pytest.mark.parametrize("body", [b"<html>", b'{"error": 1}', b"[1]"])
def test_invalid_search_response_is_rejected(body):
    with serve_http_peer(lambda _: (200, "text/html", body)) as (url, _), pytest.raises(PeerError, match="QIDO-RS"):
        search_studies(Settings(), DicomWebSource(url=url), {})
