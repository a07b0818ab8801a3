"""Reserves TPU slices. A slice's hosts work only together, so a worker group takes a whole one."""

import asyncio
from typing import Any

from aviary.config.schema import TpuSlice
from aviary.errors import SetupError


async def reserve_slice(tpu: TpuSlice, bundle: dict[str, float], timeout_s: float) -> Any:
    """Reserve a whole TPU slice as a placement group, or raise SetupError after `timeout_s`."""
    from ray.util.tpu import slice_placement_group

    def give_back(late: asyncio.Future[Any]) -> None:
        """Release a slice whose reservation finished after the caller was cancelled."""
        if not late.exception():
            late.result().shutdown()

    version = "v5litepod" if tpu.version == "v5e" else tpu.version
    reserving = asyncio.ensure_future(
        asyncio.to_thread(
            slice_placement_group, tpu.topology, version, bundle, head_reservation_timeout_s=timeout_s
        )
    )
    try:
        return await asyncio.shield(reserving)
    except asyncio.CancelledError:
        reserving.add_done_callback(give_back)
        raise
    except ValueError as error:
        raise SetupError(f"scaling_config.tpu: {error}") from None
    except (TimeoutError, RuntimeError):
        raise SetupError(
            f"No {tpu.version} slice of {tpu.topology} was free within {timeout_s:g} s. "
            "Add one, or raise scaling_config.pg_timeout_s."
        ) from None
