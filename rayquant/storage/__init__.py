"""Every file that a job reads or writes goes through a `Folder`: local, mounted, in a bucket or on the hub."""

from rayquant.storage.folder import PARTIAL_SUFFIX, Folder

__all__ = ["PARTIAL_SUFFIX", "Folder"]
