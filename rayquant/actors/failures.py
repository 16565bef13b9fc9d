"""Ray's errors, as what is to be done about them."""

import re

from rayquant.errors import RayquantError, first_line
from rayquant.tasks.task import DamagedSave, DataLost

_DEVICE_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|(CUDA|HIP|XPU|NPU) (error: )?out of memory|_STATUS_ALLOC_FAILED")
_DEVICE_FAULT = re.compile(
    r"((CUDA|HIP|cuDNN|cusolver) error|AcceleratorError(?!: (CUDA|HIP))|Triton Error \[CUDA\]):.*"
)


class ActorLost(RayquantError):
    """Its task can run again on another."""


def classified(error: BaseException, spill_directory: str | None) -> RayquantError:
    """The message is a clause, with no full stop."""
    from ray import exceptions

    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    if isinstance(cause, exceptions.OutOfMemoryError):
        return ActorLost("its node ran out of host memory; lower --workers or --memory-budget")
    if isinstance(cause, exceptions.RayActorError) and cause is error:
        if cause.actor_init_failed:
            # A constructor's own error is the last line of Ray's account.
            reason = str(cause).strip().splitlines()[-1].removeprefix("rayquant.errors.RayquantError: ")
            return RayquantError(f"an actor could not start ({reason})")
        return ActorLost("its process or node died")
    if isinstance(cause, exceptions.ObjectLostError | exceptions.RayActorError | exceptions.NodeDiedError):
        return DataLost("activations were lost with a node")
    if isinstance(cause, exceptions.OutOfDiskError | exceptions.ObjectStoreFullError):
        where = spill_directory or "Ray's spill directory"
        return RayquantError(f"the object store is full, and there is no room in {where}")
    if isinstance(cause, RayquantError):
        return (DamagedSave if isinstance(cause, DamagedSave) else RayquantError)(first_line(cause))
    # By its text, since each library and each kind of device has classes of its own.
    account = f"{type(cause).__name__}: {cause}"
    if _DEVICE_OUT_OF_MEMORY.search(account):
        return RayquantError("the device ran out of memory; lower --memory-budget")
    if fault := _DEVICE_FAULT.search(account):
        # CUDA cannot go on in a process once it has failed there.
        return ActorLost(f"its GPU failed ({fault[0].strip()})")
    return RayquantError(f"{type(cause).__name__}: {first_line(cause)}")
