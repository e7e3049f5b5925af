"""An OpenID Connect provider on loopback. It checks the client's secret and PKCE, and issues JWT access tokens.

oidc-provider-mock 0.4.8 does neither of the last two, and its authorization endpoint fails with Authlib 1.10.
"""

import json
import secrets
import threading
import time
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.jwk import KeySet, RSAKey

CLIENT_ID, CLIENT_SECRET = "mcif", "the-client-secret"
READER_NAME = "Zoë Łącka-Müller"
USER_CLAIMS = {
    "reader-id": {"name": READER_NAME, "preferred_username": "zlacka", "groups": ["oncology", "radiology", "staff"]},
    "viewer-id": {"name": "Victor Viewer", "groups": ["oncology"]},
    "visitor-id": {"name": "Vera Visitor", "groups": ["staff"]},
}
SUBJECT_WITH_MINIMAL_ID_TOKEN = "viewer-id"  # its name and groups are only at the UserInfo endpoint
LOGIN_FORM = '<form method="post"><label>User <input name="sub"></label><button>Authorize</button></form>'


def generate_signing_key():
    return RSAKey.generate_key(2048, auto_kid=True)


class IdentityProvider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), ProviderRequestHandler)
        self.signing_key, self.grants, self.id_token_overrides = generate_signing_key(), {}, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.settings = {
            "oidc_issuer": self.url,
            "oidc_client_id": CLIENT_ID,
            "oidc_client_secret": CLIENT_SECRET,
            "oidc_roles": {"radiology": "reader", "oncology": "viewer"},
        }

    @classmethod
    @contextmanager
    def run(cls):
        with cls() as provider:
            threading.Thread(target=provider.serve_forever, daemon=True).start()
            yield provider
            provider.shutdown()

    def issue_token(self, subject="reader-id", signing_key=None, **overrides):
        """Return a JWT with the claims of `subject`. An override of None removes that claim."""
        claims = {"iss": self.url, "aud": CLIENT_ID, "sub": subject, "iat": (now := int(time.time())), "exp": now + 600}
        claims = {
            name: value for name, value in (claims | USER_CLAIMS[subject] | overrides).items() if value is not None
        }
        return jwt.encode({"alg": "RS256", "kid": self.signing_key.kid}, claims, signing_key or self.signing_key)

    def authorize(self, client, subject):
        """Start a login with the httpx `client`, approve it as `subject`, and return the callback URL."""
        authorization_url = client.get("/auth/login").headers["Location"]
        return httpx.post(authorization_url, data={"sub": subject}, trust_env=False).headers["Location"]


class ProviderRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, path = self.server, urlsplit(self.path).path
        if path == "/.well-known/openid-configuration":
            endpoints = {
                f"{name}_endpoint": f"{provider.url}/{name}" for name in ("authorization", "token", "userinfo")
            }
            self._send_json({"issuer": provider.url, "jwks_uri": f"{provider.url}/jwks"} | endpoints)
        elif path == "/jwks":
            self._send_json(KeySet([provider.signing_key]).as_dict(private=False))
        elif path == "/userinfo":
            access_token = self.headers["Authorization"].removeprefix("Bearer ")
            self._send_json(jwt.decode(access_token, provider.signing_key).claims)
        else:
            self._send(200, {"Content-Type": "text/html"}, LOGIN_FORM)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if self.path == "/token":
            return self._exchange_code(form)
        grant = self.server.grants[code := secrets.token_hex(8)] = dict(parse_qsl(urlsplit(self.path).query)) | form
        query = urlencode({"code": code, "state": grant["state"]})
        return self._send(303, {"Location": f"{grant['redirect_uri']}?{query}"})

    def log_message(self, *_):
        pass

    def _exchange_code(self, form):
        provider, grant = self.server, self.server.grants.pop(form["code"], {})
        if (
            self.headers["Authorization"] != f"Basic {b64encode(f'{CLIENT_ID}:{CLIENT_SECRET}'.encode()).decode()}"
            or grant.get("redirect_uri") != form["redirect_uri"]
            or grant.get("code_challenge") != create_s256_code_challenge(form["code_verifier"])
        ):
            return self._send_json({"error": "invalid_grant"}, 400)
        omitted = {"name": None, "groups": None} if grant["sub"] == SUBJECT_WITH_MINIMAL_ID_TOKEN else {}
        id_token = provider.issue_token(
            grant["sub"], **{"nonce": grant["nonce"]} | omitted | provider.id_token_overrides
        )
        access_token = provider.issue_token(grant["sub"])
        return self._send_json({"token_type": "Bearer", "access_token": access_token, "id_token": id_token})

    def _send_json(self, document, status=200):
        self._send(status, {"Content-Type": "application/json"}, json.dumps(document))

    def _send(self, status, headers, body=""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())
