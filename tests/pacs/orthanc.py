"""A real Orthanc, with its DICOMweb plugin, on loopback."""

import json
from contextlib import contextmanager

import httpx

from tests.processes import find_free_port, require_executable, run_in_background, wait_until
from tests.studies import build_zip

PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


class Orthanc:
    def __init__(self, directory):
        self.directory, self.http_port, self.dicom_port = directory, find_free_port(), find_free_port()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.http_port}", timeout=100, trust_env=False)
        self.dicomweb_url = f"http://127.0.0.1:{self.http_port}/dicom-web"

    @contextmanager
    def run(self, mcif_url, mcif_key, mcif_dicom_port):
        settings = {
            "StorageDirectory": str(self.directory / "storage"),
            "IndexDirectory": str(self.directory / "storage"),
            "HttpPort": self.http_port,
            "DicomPort": self.dicom_port,
            "Plugins": [PLUGIN],
            "SyncStorageArea": False,
            "DicomModalities": {"mcif": ["MCIF", "127.0.0.1", mcif_dicom_port]},
            "DicomWeb": {
                "Servers": {
                    "mcif": {"Url": f"{mcif_url}/dicomweb/", "HttpHeaders": {"Authorization": f"Bearer {mcif_key}"}}
                }
            },
        }
        (self.directory / "orthanc.json").write_text(json.dumps(settings))
        with run_in_background(require_executable("Orthanc"), self.directory / "orthanc.json") as process:
            wait_until(lambda: self.http.get("/system").is_success)
            yield self
            process.terminate()
            process.wait()

    def add_instances(self, instances):
        """Upload `instances` and return Orthanc's id of their study."""
        return self.http.post("/instances", content=build_zip(instances)).raise_for_status().json()[0]["ParentStudy"]

    def list_modalities(self, study_id):
        return sorted(
            series["MainDicomTags"]["Modality"] for series in self.http.get(f"/studies/{study_id}/series").json()
        )
