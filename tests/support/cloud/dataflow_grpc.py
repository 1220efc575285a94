"""Serves the Dataflow mock over gRPC and TLS, at https://127.0.0.1."""

import datetime
import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.cloud import dataflow_v1beta3 as api


def serve(mock):
    """Returns the running server, and the file of its self-signed certificate."""

    def create(request):
        return mock.submit(api.Job.to_json(request.job, indent=None))

    def part(name):
        return lambda request: mock.describe(request.job_id, name)

    def messages(request):
        only_errors = request.minimum_importance == api.JobMessageImportance.JOB_MESSAGE_ERROR
        return mock.describe(request.job_id, "messages", only_errors)

    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
    for service, method, answer, kind in [
        ("Jobs", "CreateJob", create, api.Job),
        ("Jobs", "GetJob", part(""), api.Job),
        ("Metrics", "GetJobMetrics", part("metrics"), api.JobMetrics),
        ("Messages", "ListJobMessages", messages, api.ListJobMessagesResponse),
    ]:
        handlers = {method: _handler(getattr(api, f"{method}Request"), answer, kind)}
        name = f"google.dataflow.v1beta3.{service}V1Beta3"
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    key, certificate = _self_signed()
    server.add_secure_port("127.0.0.1:443", grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    (mock.folder / "roots.pem").write_bytes(certificate)
    return server, mock.folder / "roots.pem"


def _handler(request_kind, answer, kind):
    return grpc.unary_unary_rpc_method_handler(
        lambda request, _: kind.from_json(json.dumps(answer(request))),
        request_kind.deserialize,
        kind.serialize,
    )


def _self_signed():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=mock"), datetime.timedelta(1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, form, serialization.NoEncryption()), certificate.public_bytes(pem)
