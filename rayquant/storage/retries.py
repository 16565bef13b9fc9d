"""Trying a call to storage again after an error that may pass."""

import tenacity

_LASTING_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
# pyarrow reports these as a plain OSError.
_REFUSALS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "Read-only")


def _may_pass(error: BaseException) -> bool:
    # The hub client's own HTTP library, which a job that meets no error need not load.
    from huggingface_hub.utils import httpx

    response = getattr(error, "response", None)
    if isinstance(response, httpx.Response):
        return response.status_code in (408, 429) or response.is_server_error
    if isinstance(error, httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError):
        return True
    is_refusal = any(word in str(error) for word in _REFUSALS)
    return isinstance(error, OSError) and not isinstance(error, _LASTING_ERRORS) and not is_refusal


# About 15 seconds in all.
with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(6),
    wait=tenacity.wait_exponential(multiplier=0.5),
    reraise=True,
)
