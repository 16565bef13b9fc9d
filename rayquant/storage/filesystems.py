"""The pyarrow file system behind a URI, and the credentials for it.

Credentials are held here alone, and never in a `Folder`, which is printed and put in the object store.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import parse_qsl, urlencode

from pyarrow import ArrowException, fs

from rayquant.errors import RayquantError, first_line

BUCKET_SCHEMES = ("s3", "gs")
HUB_SCHEME = "hf"
LOCAL = fs.LocalFileSystem()
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_S3_OPTIONS = {
    "endpoint_override": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}


@dataclass(frozen=True)
class Service:
    """A bucket or the hub, and how it is reached."""

    scheme: str
    bucket: str = ""
    options: str = ""


@dataclass(frozen=True)
class Credentials:
    """What actors need to reach the same storage as the driver."""

    logins: dict[Service, str] = field(repr=False)
    variables: dict[str, str] = field(repr=False)

    @classmethod
    def for_services(cls, services: Iterable[Service]) -> "Credentials":
        logins = {}
        variables = {}
        for service in services:
            if service.scheme == HUB_SCHEME:
                import huggingface_hub

                logins[service] = huggingface_hub.get_token() or ""
            elif service in _logins:
                logins[service] = _logins[service]
            elif service.scheme == "s3" and _S3_KEYS[0] in os.environ:
                variables = {name: os.environ.get(name, "") for name in _S3_KEYS}
        return cls(logins, variables)

    def adopt(self) -> None:
        _logins.update(self.logins)
        os.environ.update(self.variables)


_logins: dict[Service, str] = {}


def bucket_service(scheme: str, authority: str, query: str) -> Service:
    """From a URI's parts. The driver's endpoint and region are fixed here, so that every node uses the same."""
    login, _, bucket = authority.rpartition("@")
    options = dict(parse_qsl(query))
    if scheme == "s3":
        options = _s3_defaults(options) | options
    if scheme == "gs":
        options.setdefault("retry_limit_seconds", "15")  # or else each of our own tries takes up to 15 minutes
    service = Service(scheme, bucket, urlencode(options))
    if login:
        _logins[service] = login
    return service


def _s3_defaults(given: dict[str, str]) -> dict[str, str]:
    defaults = {}
    for option, variables in _S3_OPTIONS.items():
        if value := next(filter(None, map(os.environ.get, variables)), None):
            defaults[option] = value
    if "endpoint_override" in given | defaults:
        defaults.setdefault("region", "us-east-1")  # or else pyarrow asks Amazon where the bucket is
    return defaults


def filesystem(service: Service | None) -> fs.FileSystem:
    return LOCAL if service is None else _connected(service, _logins.get(service, ""))


@cache
def _connected(service: Service, login: str) -> fs.FileSystem:
    if service.scheme == HUB_SCHEME:
        return _hub(service.options, login)
    try:
        authority = f"{login}@{service.bucket}" if login else service.bucket
        return fs.FileSystem.from_uri(f"{service.scheme}://{authority}?{service.options}")[0]
    except (ArrowException, OSError) as error:
        reason = "its login or options are not valid" if login else first_line(error)
        raise RayquantError(f"{service.scheme}://{service.bucket} cannot be reached ({reason}).") from None


def _hub(endpoint: str, token: str) -> fs.FileSystem:
    from rayquant.storage.hub_files import HubFiles

    return fs.PyFileSystem(fs.FSSpecHandler(HubFiles(endpoint=endpoint, token=token or None)))
