"""Every file that a job reads or writes goes through a `Folder`: local, mounted, in a bucket or on the hub."""

from rayquant.storage.folder import Folder, final_name

__all__ = ["Folder", "final_name"]
