"""The Hugging Face hub's client. Importing it takes a while, so this is imported late."""

import huggingface_hub as hub
from huggingface_hub import constants

__all__ = ["constants", "hub"]

# Behind a slow mirror, people set the client's timeouts to "never". Its HTTP library fails on those of over 24 days.
_LONGEST_TIMEOUT_SECONDS = 24 * 3600
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT_SECONDS)
