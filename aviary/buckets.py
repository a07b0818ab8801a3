"""Helpers that all uses of S3 share. boto3 is slow to import, so import this only for a bucket."""

import os
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError


def split_uri(uri: str) -> tuple[str, str]:
    """Split an s3:// URI into its bucket, and a key prefix that is empty or ends in a slash."""
    bucket, _, prefix = uri.removeprefix("s3://").strip("/").partition("/")
    return bucket, f"{prefix}/" if prefix else ""


def new_client(*, attempts: int, endpoint_url: str | None = None, anonymous: bool = False) -> Any:
    """Create a boto3 S3 client that also works with GCS, R2 and MinIO."""
    config = Config(
        connect_timeout=5,
        retries={
            "mode": "standard",
            "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS") or attempts),
        },
        max_pool_connections=80,
        # GCS, R2 and older MinIO refuse the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=UNSIGNED if anonymous else None,
    )
    # Unlike AWS's other tools, boto3 reads only AWS_DEFAULT_REGION.
    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    return session.client("s3", endpoint_url=endpoint_url, config=config)


def is_transient(error: ClientError) -> bool:
    """Return whether an S3 error is transient: a 5xx or a 429."""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return bool(status >= 500 or status == 429)


def explain_answer(error: ClientError) -> str:
    """Return a message for an S3 error response, with advice on what to do."""
    advice = "Try again shortly." if is_transient(error) else "Check the URI and the AWS credentials."
    return f"S3 answered {error.response['Error'].get('Code', 'an error')}. {advice}"
