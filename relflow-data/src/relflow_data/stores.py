"""The clients of S3, Google Cloud Storage and Azure, with each one's usual credentials, and their errors in words."""

import datetime
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from relflow.errors import DataError, SchemaError

#: Google's client would go on trying for 15 minutes.
_RETRY_TIME = datetime.timedelta(seconds=20)
_SETTINGS = {
    "s3": "Credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role.",
    "gs": "Credentials come from GOOGLE_APPLICATION_CREDENTIALS, gcloud's login, or the machine's account.",
    "abfs": "Credentials come from AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN, or Azure's default login.",
}
_REFUSED = re.compile(
    r"(?i)denied|forbidden|status 40[13]|unauthenticated|authori[sz]|credential|signature|access.?key"
)
_ABSENT = re.compile(r"(?i)no.such.(bucket|key)|not.?found|does not exist")


def form(scheme: str) -> str:
    return f"{scheme}://{'CONTAINER@ACCOUNT.dfs.core.windows.net' if scheme.startswith('abfs') else 'BUCKET'}/KEY"


def credentials(scheme: str) -> str:
    return _SETTINGS[scheme[:4]]


def s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def filesystem(scheme: str, bucket: str) -> Any:
    settings = frozenset(each for each in os.environ.items() if each[0].startswith(("AWS_", "AZURE_", "GOOGLE_")))
    return _client(scheme, bucket, settings, os.getpid())


@functools.cache
def _client(scheme: str, bucket: str, settings: object, process: int) -> Any:
    """A client keeps the settings that it began with, and a forked worker must not share its parent's connections."""
    from pyarrow import fs  # Slow to import.

    if scheme == "s3":
        endpoint = s3_endpoint()
        region = None if endpoint else fs.resolve_s3_region(bucket)
        return fs.S3FileSystem(endpoint_override=endpoint, region=region, allow_delayed_open=True)
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=_RETRY_TIME)
    account = bucket.partition("@")[2].partition(".")[0] or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise SchemaError(f"{scheme}://{bucket} names no account. Write {form(scheme)}.")
    if key := os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"):
        return fs.AzureFileSystem(account, account_key=key)
    return fs.AzureFileSystem(account, sas_token=os.environ.get("AZURE_STORAGE_SAS_TOKEN") or None)


@contextmanager
def reaching(url: object, verb: str = "read") -> Iterator[None]:
    """Says which object a client's error is about, and what to do."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        # The client begins with the key, whose words must not be taken for the reason.
        cause = re.sub(r"^When .*?': ", "", " ".join(str(error).split()))[:300].rstrip(". ")
        if _REFUSED.search(cause):
            advice = f"The store refused. {credentials(str(url).partition(':')[0])}"
        elif _ABSENT.search(cause):
            advice = "Check that the bucket and the key exist."
        else:
            advice = "Check the connection to the store, and try again."
        raise DataError(f"{url} cannot be {verb} ({cause}). {advice}") from None
