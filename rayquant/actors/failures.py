"""Ray's errors, as what is to be done about them."""

from rayquant.actors.messages import DamagedSave
from rayquant.errors import RayquantError, first_line


class ActorLost(RayquantError):
    """Its task can run again on another."""


class DataLost(RayquantError):
    """An object is gone with its node, so work goes back to what is stored."""


def classified(error: BaseException, spill_directory: str | None) -> RayquantError:
    """The message is a clause, with no full stop."""
    from ray import exceptions

    cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    if isinstance(cause, exceptions.OutOfMemoryError):
        return ActorLost("its node ran out of host memory; lower --workers or --memory-budget")
    if isinstance(cause, exceptions.RayActorError) and cause is error:
        if cause.actor_init_failed:
            # A constructor's own error is the last line of Ray's account.
            return RayquantError(f"an actor could not start ({str(cause).strip().splitlines()[-1]})")
        return ActorLost("its process or node died")
    if isinstance(cause, exceptions.ObjectLostError | exceptions.RayActorError | exceptions.NodeDiedError):
        return DataLost("activations were lost with a node")
    if isinstance(cause, exceptions.OutOfDiskError | exceptions.ObjectStoreFullError):
        where = spill_directory or "Ray's spill directory"
        return RayquantError(f"the object store is full, and there is no room in {where}")
    if type(cause).__name__ == "OutOfMemoryError":
        return RayquantError("the device ran out of memory; lower --memory-budget")
    if isinstance(cause, RayquantError):
        return (DamagedSave if isinstance(cause, DamagedSave) else RayquantError)(first_line(cause))
    return RayquantError(f"{type(cause).__name__}: {first_line(cause)}")
