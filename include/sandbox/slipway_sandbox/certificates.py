"""One authority for etcd, the API server and the node. Whoever can reach any of them can run code here."""

import base64
import ssl

import trustme

from slipway_sandbox.home import Home


def issue_certificates(home: Home) -> None:
    if (home.path / "tls" / "ca.pem").exists():
        return
    authority = trustme.CA(organization_name="Slipway sandbox")
    # The components use this one both to serve and to call each other.
    leaf = authority.issue_cert("127.0.0.1", "localhost")
    home.write("tls/key.pem", leaf.private_key_pem.bytes().decode())
    home.write("tls/cert.pem", leaf.cert_chain_pems[0].bytes().decode())
    home.write("tls/tokens-key.pem", trustme.CA().private_key_pem.bytes().decode())
    home.write("tls/ca.pem", authority.cert_pem.bytes().decode())


def tls_file(home: Home, name: str) -> str:
    return str(home.path / "tls" / f"{name}.pem")


def mutual_tls(home: Home, purpose: ssl.Purpose = ssl.Purpose.SERVER_AUTH) -> ssl.SSLContext:
    context = ssl.create_default_context(purpose, cafile=tls_file(home, "ca"))
    context.load_cert_chain(tls_file(home, "cert"), tls_file(home, "key"))
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def kubeconfig(home: Home, token: str, namespace: str) -> dict[str, object]:
    authority = base64.b64encode((home.path / "tls" / "ca.pem").read_bytes()).decode()
    cluster = {"server": home.url("kubernetes", "https"), "certificate-authority-data": authority}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "slipway",
        "clusters": [{"name": "slipway", "cluster": cluster}],
        "users": [{"name": "slipway", "user": {"token": token}}],
        "contexts": [{"name": "slipway", "context": {"cluster": "slipway", "user": "slipway", "namespace": namespace}}],
    }
