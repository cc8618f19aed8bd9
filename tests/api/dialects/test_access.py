"""The API server's flags: keys, CORS and TLS."""

import ssl

import anthropic
import httpx
import pytest
import trustme

from tests.api.dialects.samples import user
from tests.client import http


def test_keys_given_as_a_flag_work_in_either_header(fleet):
    url = fleet.stack.gateway(api_keys="one,two").url
    assert http.get(f"{url}/v1/models", headers={"authorization": "bearer one"}).is_success
    asked = {"model": "parrot", "messages": user("«a»"), "max_tokens": 5}
    assert anthropic.Anthropic(base_url=url, api_key="two").messages.create(**asked).content[0].text == "a"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=url, api_key="three").messages.create(**asked)


def test_pages_of_other_origins_are_let_in_only_when_listed(fleet):
    def allowed(gateway, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return http.options(f"{gateway.url}/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    gateway = fleet.stack.gateway(cors_origins="https://a.test", api_keys="one")
    assert (allowed(gateway, "https://a.test"), allowed(gateway, "https://b.test")) == ("https://a.test", None)
    assert allowed(fleet.gateway, "https://a.test") is None


def test_with_a_certificate_it_speaks_https(fleet, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    assert httpx.get(
        f"https://127.0.0.1:{fleet.stack.gateway(tls_cert=tmp_path / 'both.pem').port}/ready", verify=context
    ).is_success
    (tmp_path / "bad.pem").write_text("nothing")
    refused = fleet.stack.baton("api", port=0, tls_cert=tmp_path / "bad.pem", redis_url=fleet.redis.url)
    assert (refused.wait(), "not a certificate" in refused.log) == (1, True)
