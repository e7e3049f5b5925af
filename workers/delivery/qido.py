"""Search a source for studies by QIDO-RS (DICOM PS3.18, 10.6)."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from workers.delivery.http import stream_request
from workers.delivery.transfer import PeerError
from workers.settings import DicomWebSource, Settings

MAX_RESPONSE_BYTES = 16 * 2**20
MAX_MATCHES = 1000
TEXT_TAGS = {
    "uid": "0020000D",
    "date": "00080020",
    "time": "00080030",
    "accession_number": "00080050",
    "description": "00081030",
    "patient_id": "00100020",
    "patient_id_issuer": "00100021",
    "birth_date": "00100030",
}
MODALITIES_IN_STUDY = "00080061"


@dataclass(frozen=True)
class StudyMatch:
    """A study in a QIDO-RS response. An attribute that the source omits is empty."""

    uid: str
    date: str
    time: str
    accession_number: str
    description: str
    patient_id: str
    patient_id_issuer: str
    birth_date: str
    modalities: frozenset[str]

    @classmethod
    def from_json(cls, attributes: dict[str, Any]) -> Self:
        def get_values(tag: str) -> list[str]:
            # Some servers return a multi-valued attribute as one backslash-separated string.
            values = attributes.get(tag, {}).get("Value") or [""]
            return [part.strip() for value in values for part in str(value or "").split("\\")]

        texts = {name: get_values(tag)[0] for name, tag in TEXT_TAGS.items()}
        return cls(**texts, modalities=frozenset(get_values(MODALITIES_IN_STUDY)) - {""})


def search_patient_studies(
    settings: Settings, source: DicomWebSource, patient_id: str, modality: str
) -> list[StudyMatch]:
    """Return the studies of `patient_id` that have `modality`. The caller must discard other patients' studies."""
    # Orthanc 1.10 does not percent-decode a query, so repeat a search without matches with wildcards for such text.
    for pattern in dict.fromkeys([patient_id, re.sub(r"[^A-Za-z0-9_.~/-]+", "*", patient_id)]):
        if matches := search_studies(settings, source, {"PatientID": pattern, "ModalitiesInStudy": modality}):
            return matches
    return []


def search_studies(settings: Settings, source: DicomWebSource, keys: dict[str, str]) -> list[StudyMatch]:
    """Return the studies that `source` matches to `keys`, from all pages of its response. Raise PeerError."""
    query = keys | {"includefield": f"{TEXT_TAGS['description']},{TEXT_TAGS['patient_id_issuer']}"}
    matches: dict[str, StudyMatch] = {}
    page = _fetch_page(settings, source, query)
    # A server may limit a page without a warning, so continue until a page has nothing new.
    while new_matches := {match.uid: match for match in page if match.uid not in matches}:
        matches |= new_matches
        if len(matches) > MAX_MATCHES:
            raise PeerError(f"The search matches more than {MAX_MATCHES} studies.")
        page = _fetch_page(settings, source, query | {"offset": str(len(matches))})
    return list(matches.values())


def _fetch_page(settings: Settings, source: DicomWebSource, query: dict[str, str]) -> list[StudyMatch]:
    headers = {"Accept": "application/dicom+json"}
    with stream_request(settings, source, "GET", "/studies", headers, query=query) as response:
        content = response.read(MAX_RESPONSE_BYTES)
    try:
        return [StudyMatch.from_json(attributes) for attributes in json.loads(content or b"[]")]
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise PeerError("The response is not a QIDO-RS response. Check the source's URL.") from error
