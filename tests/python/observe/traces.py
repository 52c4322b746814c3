"""Reads the file of a trace."""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path


@dataclasses.dataclass
class Slice:
    worker: str
    category: str
    name: str
    begin: int  # nanoseconds
    end: int
    details: dict

    def contains(self, other):
        return self.begin <= other.begin and other.end <= self.end


class Trace:
    """Reads a trace, and checks the rules whose breach makes Perfetto drop a slice or an arrow."""

    def __init__(self, path):
        events = json.loads(Path(path).read_text(encoding="utf-8"))["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.workers = list(names.values())
        self.slices = []
        threads, begun, tails, heads = defaultdict(list), {}, {}, {}
        for event in events:
            if event["ph"] == "M":
                continue
            begin = round(event["ts"] * 1000)
            end = begin + round(event.get("dur", 0) * 1000)
            if event["ph"] == "e":
                begun.pop(event["id2"]["local"]).end = end
                continue
            worker, details = names[event["pid"]], event.get("args", {})
            self.slices.append(Slice(worker, event["cat"], event["name"], begin, end, details))
            if event["ph"] == "b":
                begun[event["id2"]["local"]] = self.slices[-1]
            elif event["ph"] == "X":
                threads[event["tid"]].append(self.slices[-1])
            if "bind_id" in event:
                ends = tails if event.get("flow_out") else heads
                assert event["bind_id"] not in ends
                ends[event["bind_id"]] = self.slices[-1]
        assert not begun
        assert tails.keys() == heads.keys()
        self.arrows = [(tails[number], heads[number]) for number in tails]
        assert all(tail.begin < head.begin for tail, head in self.arrows)
        for slices in threads.values():
            _check_nesting(slices)

    def all(self, worker, name):
        return [each for each in self.slices if (each.worker, each.name) == (worker, name)]

    def one(self, worker, name):
        found = self.all(worker, name)
        assert len(found) == 1, f"{len(found)} of {name!r} among {self.names(worker)}"
        return found[0]

    def names(self, worker):
        return {each.name for each in self.slices if each.worker == worker}


def _check_nesting(slices):
    outer = []
    for each in sorted(slices, key=lambda each: (each.begin, -each.end)):
        while outer and outer[-1].end <= each.begin:
            outer.pop()
        assert not outer or outer[-1].contains(each)
        outer.append(each)
