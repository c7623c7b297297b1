"""The run in the Trace Event format, which ui.perfetto.dev opens."""

import json
from typing import Any

from stepline.ipc.control import Activity
from stepline.tools.profile.measure import Profile


def trace(profile: Profile) -> str:
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "stepline"}}]
    lanes = [pair for stage in profile.stages for pair in zip(stage.lanes, stage.report.devices, strict=True)]
    for number, (lane, device) in enumerate(lanes, 2):
        track = {"pid": 1, "tid": number}
        events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": f"{lane.name} on {device}"}})
        for start, end, activity, rows in lane.spans():
            # Whole microseconds, since Perfetto drops a span that rounding has made overlap its neighbour.
            since, until = round(start * 1e6), round(end * 1e6)
            is_busy = activity == Activity.BUSY
            name, details = (lane.name, {"queries": rows} if rows else {}) if is_busy else (activity.name.lower(), {})
            if is_busy or until > since:
                span = {"ts": since, "dur": until - since, "name": name, "cat": activity.name.lower(), "args": details}
                events.append({"ph": "X", **track, **span})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
