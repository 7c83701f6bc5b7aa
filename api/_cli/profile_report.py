"""What `lahar profile` prints."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from lahar._cli.terminal import in_units, report, say, shapes_in_words
from lahar.scheduler.diagnostics.exports import rows
from lahar.scheduler.diagnostics.measurements import operator_totals
from lahar.scheduler.diagnostics.profile import Profile

COSTLIEST = 10


def as_data(profile: Profile, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    totals = {key: getattr(profile, key) for key in ("device", "seconds", "peak", "device_peak", "host_peak")}
    return totals | {"shapes": shapes, "operators": operator_totals(profile), "steps": rows(profile)}


def show(profile: Profile, shapes: Mapping[str, tuple[int, ...]]) -> None:
    def costs(row: Mapping[str, Any]) -> dict[str, Decimal]:
        seconds = row["seconds"]
        return {
            "ms": round(Decimal(seconds * 1e3), 3),
            "%": round(Decimal(seconds and 100 * seconds / profile.seconds), 1),
            "Gop/s": round(Decimal(seconds and row["operations"] / seconds / 1e9), 2),
            "GB/s": round(Decimal(seconds and row["bytes"] / seconds / 1e9), 2),
        }

    costliest = sorted(rows(profile), key=lambda row: -row["seconds"])[:COSTLIEST]
    steps = [{"step": x["step"], "layer": x["name"], "kernel": x["kernel"]} | costs(x) for x in costliest]
    report(steps, title="The costliest steps")
    report(
        [{"operator": x["operator"], "steps": x["steps"]} | costs(x) for x in operator_totals(profile)], title="Totals"
    )
    say(f"{len(profile.steps):,} steps took {profile.seconds * 1e3:,.3f} ms on {profile.device}.")
    say(f"Inputs: {shapes_in_words(shapes)}.")
    device, host, joint = map(in_units, (profile.device_peak, profile.host_peak, profile.peak))
    say(f"Peak memory: {device} on the device, {host} on the host, {joint} together.")
