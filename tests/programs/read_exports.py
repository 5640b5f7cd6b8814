"""Reads an export with its real reader, and prints what is in it as JSON."""

import collections
import json
import sys

import duckdb
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

if sys.argv[1] == "parquet":
    print(json.dumps(duckdb.sql(sys.argv[2]).fetchall()))
else:
    with open(sys.argv[2], "rb") as file:
        packets = Trace.FromString(file.read()).packet
    tracks = {one.track_descriptor.uuid: one.track_descriptor for one in packets if one.HasField("track_descriptor")}
    slices, peaks, depth = collections.Counter(), collections.Counter(), 0
    for event in (one.track_event for one in packets if one.HasField("track_event")):
        track = tracks[event.track_uuid]
        if event.type == TrackEvent.TYPE_COUNTER:
            assert track.counter.unit == track.counter.UNIT_SIZE_BYTES and tracks[track.parent_uuid].process.pid
            peaks[track.name] = max(peaks[track.name], event.counter_value)
        else:
            assert track.thread.tid
            depth += 1 if event.type == TrackEvent.TYPE_SLICE_BEGIN else -1
            slices[event.name] += event.type == TrackEvent.TYPE_SLICE_BEGIN
    print(json.dumps({"slices": slices, "peaks": peaks, "open": depth}))
