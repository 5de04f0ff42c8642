"""Which layers belong to a net in a given phase, level and set of stages."""

from dataclasses import dataclass

from caffe_repro.proto.positions import Origin
from caffe_repro.proto.schema import PHASES, Message, Phase


@dataclass(frozen=True)
class NetState:
    phase: Phase
    level: int = 0
    stages: frozenset[str] = frozenset()

    def overlaid(self, state: Message) -> "NetState":
        """A stated phase or level replaces ours; stages add up."""
        return NetState(
            PHASES[state.phase] if state.HasField("phase") else self.phase,
            state.level if state.HasField("level") else self.level,
            self.stages | set(state.stage),
        )

    def includes(self, layer: Message, origin: Origin) -> bool:
        if layer.include and layer.exclude:
            raise origin.at("exclude").error("the layer has both include and exclude rules", hint="keep one kind")
        if layer.include:
            return any(map(self._matches, layer.include))
        return not any(map(self._matches, layer.exclude))

    def _matches(self, rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or PHASES[rule.phase] == self.phase)
            and (not rule.HasField("min_level") or self.level >= rule.min_level)
            and (not rule.HasField("max_level") or self.level <= rule.max_level)
            and self.stages.issuperset(rule.stage)
            and self.stages.isdisjoint(rule.not_stage)
        )
