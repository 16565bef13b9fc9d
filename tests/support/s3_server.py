"""Fixtures for a bucket on moto's S3 server, on loopback."""

import logging
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

SECRET = "not-for-any-log"


@pytest.fixture(scope="session")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        self.name, self.client = uuid.uuid4().hex, boto3.client("s3", endpoint_url=endpoint, **keys)
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder, prefix):
        for file in folder.iterdir():
            self.client.upload_file(str(file), self.name, f"{prefix}/{file.name}")
        return f"s3://{self.name}/{prefix}"

    def keys(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return [item["Key"] for item in listed if not item["Key"].endswith("/")]

    def download(self, prefix, folder):
        folder.mkdir()
        for key in self.keys(prefix):
            self.client.download_file(self.name, key, str(folder / key.removeprefix(f"{prefix}/")))
        return folder


@pytest.fixture
def bucket(endpoint, monkeypatch):
    """The keys are the driver's alone: the cluster started without them."""
    variables = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return Bucket(endpoint)
