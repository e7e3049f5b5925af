import os
import time

import httpx
import pytest
from fastapi.testclient import TestClient
from joserfc import jwt
from joserfc.jwk import OctKey

from service import private_redis
from service.api.app import create_app
from service.oidc.identity import Identity
from tests.access.audit_queries import read_audit_events
from tests.access.identity_provider import CLIENT_ID, READER_NAME, generate_signing_key
from tests.processes import find_free_port, run_cli, wait_until
from workers.backend import Backend
from workers.settings import Settings

PUBLIC_URL = "https://mcif.example.org"  # only a Host header: TestClient opens no socket


@pytest.fixture
def open_second_api(hospital, provider):
    """A factory of in-process APIs that share the service's Redis. Each is called as if through a TLS proxy."""

    def open_api(**overrides):
        assert hospital.url
        settings = Settings(redis_url=private_redis.get_url(hospital.data_dir), **provider.settings | overrides)
        return TestClient(create_app(Backend.open(settings)), PUBLIC_URL, follow_redirects=False)

    return open_api


def log_in(client, provider, subject):
    return client.get(provider.authorize(client, subject))


def test_access_token_gives_highest_role_of_its_groups(hospital, provider):
    def get_caller(**claims):
        return hospital.create_client(provider.issue_token(**claims)).get("/v1/caller").json()

    caller = get_caller(aud=["another", CLIENT_ID])
    assert (caller["name"], caller["display_name"], caller["role"]) == ("oidc:reader-id", READER_NAME, "reader")
    assert "sign" in caller["permissions"]
    assert "sign" not in get_caller(client_id="reader-id")["permissions"]
    assert (get_caller(groups="oncology")["role"], get_caller(name=None)["display_name"]) == ("viewer", "zlacka")
    for groups in (None, [], "radiology-students", [{"radiology": 1}]):
        assert get_caller(groups=groups)["code"] == "forbidden_role"


@pytest.mark.parametrize(
    ("claims", "is_device"),
    [
        ({"sub": "d952cf23", "azp": "pacs", "preferred_username": "zlacka"}, False),
        ({"sub": "d952cf23", "azp": "pacs", "preferred_username": "service-account-pacs"}, True),
        ({"sub": "d952cf23", "azp": "pacs", "idtyp": "app"}, True),
        ({"sub": "pacs@clients", "azp": "pacs"}, True),
        ({"sub": "pacs", "cid": "pacs"}, True),
    ],
)
def test_client_credentials_token_is_a_device(claims, is_device):
    assert Identity.from_claims(claims, Settings()).is_device == is_device


def test_invalid_access_tokens_are_rejected(hospital, provider):
    valid_token = provider.issue_token()
    claims, public_key = jwt.decode(valid_token, provider.signing_key).claims, provider.signing_key.as_pem(False)
    tokens = {
        "expired": provider.issue_token(exp=int(time.time()) - 1),
        "no expiry": provider.issue_token(exp=None),
        "textual expiry": provider.issue_token(exp="never"),
        "not yet valid": provider.issue_token(nbf=int(time.time()) + 300),
        "wrong signature": provider.issue_token(signing_key=generate_signing_key()),
        "wrong audience": provider.issue_token(aud="another"),
        "similar audience": provider.issue_token(aud=f"{CLIENT_ID}-test"),
        "no audience": provider.issue_token(aud=None),
        "wrong issuer": provider.issue_token(iss=f"{provider.url}/another"),
        "no subject": provider.issue_token(sub=None),
        "ID token": provider.issue_token(nonce="of-a-login"),
        "unsigned": f"eyJhbGciOiJub25lIn0.{valid_token.split('.')[1]}.",
        "symmetric": jwt.encode({"alg": "HS256"}, claims, OctKey.import_key(public_key[30:])),
        "malformed": "a.b.c",
        "empty": "..",
        "list header": "W10.W10.W10",
        "opaque": "Zm9vYmFy",
    }
    statuses = {name: hospital.create_client(token).get("/v1/jobs").status_code for name, token in tokens.items()}
    assert statuses == dict.fromkeys(tokens, 401)


def test_session_works_in_another_process_until_logout(hospital, provider, open_second_api):
    browser, second_api = hospital.create_client(None), open_second_api()
    assert "prompt" not in httpx.URL(browser.get("/auth/login").headers["Location"]).params
    assert log_in(browser, provider, "viewer-id").headers["Location"] == "/"
    cookie = {"Cookie": f"__Host-mcif_session={browser.cookies['mcif_session']}"}
    assert second_api.get("/v1/caller", headers=cookie).json()["role"] == "viewer"
    assert browser.get("/v1/jobs", headers={"MCIF-Expected-User": "oidc%3Areader-id"}).status_code == 401
    assert browser.post("/auth/logout").status_code == 204
    assert second_api.get("/v1/caller", headers=cookie).status_code == 401
    assert httpx.URL(browser.get("/auth/login").headers["Location"]).params["prompt"] == "login"
    events = read_audit_events(hospital.data_dir, "--user", "Victor Viewer")
    assert [event["event"] for event in events[-2:]] == ["logged_in", "logged_out"]


def test_session_cookie_is_protected_and_expires(provider, open_second_api):
    browser = open_second_api(session_hours=1e-4)
    response = log_in(browser, provider, "reader-id")
    cookie = next(value for value in response.headers.get_list("Set-Cookie") if "mcif_session" in value)
    assert cookie.startswith("__Host-")
    assert {"HttpOnly", "Secure", "SameSite=strict"} <= set(cookie.split("; "))
    wait_until(lambda: browser.get("/v1/caller").status_code == 401)


def test_session_rejects_cross_site_requests(hospital, provider):
    log_in(browser := hospital.create_client(None), provider, "reader-id")
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        for path in (f"/v1/jobs/{'0' * 32}/rerun", "/auth/logout"):
            assert browser.post(path, headers=headers).json()["code"] == "forbidden_origin"
    assert browser.get("/v1/jobs", headers={"Origin": hospital.url}).status_code == 200


def test_callback_needs_own_browser_unused_code_and_role(hospital, provider):
    browser, other_browser = hospital.create_client(None), hospital.create_client(None)
    callback_url = provider.authorize(browser, "reader-id")
    login_cookie = {"Cookie": f"mcif_login={browser.cookies['mcif_login']}"}
    failures = [other_browser.get(callback_url)]
    provider.authorize(other_browser, "viewer-id")
    failures.append(other_browser.get(callback_url))
    assert browser.get(callback_url).headers["Location"] == "/"
    failures += [other_browser.get(callback_url, headers=login_cookie), log_in(other_browser, provider, "visitor-id")]
    assert [response.headers["Location"] for response in failures] == [
        f"/?login_error={code}" for code in ("unauthorized", "unauthorized", "unauthorized", "forbidden_role")
    ]
    assert other_browser.get("/v1/caller").status_code == 401
    event = read_audit_events(hospital.data_dir, "--user", "visitor-id")[-1]
    assert (event["event"], event["details"]["code"]) == ("request_rejected", "forbidden_role")


@pytest.mark.parametrize("overrides", [{"nonce": "another"}, {"aud": "another"}, {"exp": 1}, {"iss": "another"}])
def test_invalid_id_token_starts_no_session(overrides, hospital, provider, monkeypatch):
    monkeypatch.setattr(provider, "id_token_overrides", overrides)
    response = log_in(browser := hospital.create_client(None), provider, "reader-id")
    assert (response.headers["Location"], browser.get("/v1/caller").status_code) == ("/?login_error=unauthorized", 401)


def test_rotated_signing_key_is_fetched(provider, open_second_api, monkeypatch):
    api = open_second_api()
    for _ in range(2):
        assert api.get("/v1/caller", headers={"Authorization": f"Bearer {provider.issue_token()}"}).is_success
        monkeypatch.setattr(provider, "signing_key", generate_signing_key())


def test_api_key_works_during_provider_outage(open_second_api):
    api = open_second_api(oidc_issuer=f"http://127.0.0.1:{find_free_port()}", api_key="a.dotted.key")
    assert api.get("/auth/login").json()["code"] == "provider_unavailable"
    assert api.get("/v1/caller", headers={"Authorization": "Bearer a.dotted.key"}).json()["role"] == "operator"


@pytest.mark.parametrize(
    "variables",
    [
        {"MCIF_OIDC_ISSUER": ""},
        {"MCIF_OIDC_ISSUER": "http://login.invalid"},
        {"MCIF_OIDC_ROLES": ""},
        {"MCIF_OIDC_ROLES": '{"staff": "admin"}'},
    ],
)
def test_incomplete_or_unsafe_provider_settings_are_rejected(variables):
    valid = {
        "MCIF_OIDC_ISSUER": "https://login.invalid",
        "MCIF_OIDC_CLIENT_ID": "a",
        "MCIF_OIDC_ROLES": '{"a": "reader"}',
    }
    os.environ.update(valid)
    assert run_cli("keys", "list").exit_code == 0
    os.environ.update(variables)
    assert "invalid_settings" in run_cli("keys", "list").stderr
