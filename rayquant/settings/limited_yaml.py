"""Reading users' YAML within limits. A few lines of aliases can stand for billions of values."""

import reprlib
from typing import Any, NamedTuple

import yaml

from rayquant.errors import first_line

MAX_YAML_BYTES = 1 << 20
_MAX_VALUES = 50_000
_MAX_DEPTH = 32
_MAX_NUMBER_LENGTH = 100
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


class _Extent(NamedTuple):
    """Of a node, with its aliases spelt out."""

    values: int
    characters: int
    depth: int


class _LimitedLoader(yaml.SafeLoader):
    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, _Extent] = {}
        self._open_nodes = 0
        self._values_read = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._open_nodes += 1
        self._values_read += 1
        _check(_Extent(self._values_read, 0, self._open_nodes))
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node
        if not is_alias:
            self._extents[node] = self._extent_of(node)
        elif node not in self._extents:
            raise ValueError("an alias lies inside what it stands for")
        _check(self._extents[node])
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag in _NUMBER_TAGS and len(node.value) > _MAX_NUMBER_LENGTH:
            raise ValueError(f"a number has more than {_MAX_NUMBER_LENGTH} digits")
        try:
            return super().construct_object(node, deep)
        # PyYAML lets the errors of Python's own conversions through.
        except (ValueError, LookupError, AttributeError):
            problem = f"it is no valid {node.tag.rpartition(':')[2]}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys, and drop the first in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                name = key.value.replace("-", "_")
                if name in seen:
                    problem = f"{reprlib.repr(key.value)} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(name)
        return node

    def _extent_of(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value), 1)
        children = [one for pair in node.value for one in pair] if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        return _Extent(
            values=1 + sum(extent.values for extent in extents),
            characters=sum(extent.characters for extent in extents),
            depth=1 + max((extent.depth for extent in extents), default=0),
        )


def parse_yaml(content: str | bytes) -> Any:
    """Raises `ValueError`, with a reason that fits into a sentence."""
    if len(content) > MAX_YAML_BYTES:
        raise ValueError("it is larger than the limit of 1 MiB")
    try:
        return yaml.load(content, _LimitedLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"it is not valid YAML at line {line} ({error.problem})") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML ({first_line(error)})") from None


def _check(extent: _Extent) -> None:
    if extent.depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if extent.values > _MAX_VALUES:
        raise ValueError(f"it holds more than {_MAX_VALUES:,} values, with its aliases spelt out")
    if extent.characters > MAX_YAML_BYTES:
        raise ValueError("it is larger than the limit of 1 MiB, with its aliases spelt out")
