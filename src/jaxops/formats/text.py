"""Parses the text format of protocol buffers, in less time than the library takes over a whole graph.

The library's parser is pure Python and slow. Most of a graph's text is `attr { ... }` blocks that repeat
thousands of times, so each distinct block is parsed once and the rest only skimmed.
"""

import re
from typing import Any

from google.protobuf import text_format

from jaxops.errors import InvalidArgumentError
from jaxops.schema.messages import Message

# A node as TensorFlow prints it, at any depth: its plain fields, then its attributes, then the rest.
_PLAIN = r'"[ !#-\[\]-~]*"'  # a string with no escapes
_NODE = re.compile(
    rf"^( *)(?:node|node_def) \{{\n((?:\1  (?:name|op|input|device): {_PLAIN}\n)+)"
    r"((?:\1  attr \{\n(?:\1    .*\n)*+\1  \}\n)*+)",
    re.MULTILINE,
)
_PLAIN_FIELD = re.compile(r'(\w+): "(.*)"')
_MARK = "\x01"  # starts the stand-in name of a skimmed node


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{name}, line {line}: the text is not UTF-8; save it as UTF-8") from None


def _library_parse(text: str, message: Message) -> Message:
    return text_format.Parse(text, message, allow_unknown_field=True)


def _nodes(message: Message) -> list[Message]:
    """The nodes of a GraphDef, MetaGraphDef or SavedModel, with those of its functions."""
    if hasattr(message, "meta_graphs"):
        return [node for graph in message.meta_graphs for node in _nodes(graph)]
    if hasattr(message, "graph_def"):
        return _nodes(message.graph_def)
    return [*message.node, *(node for function in message.library.function for node in function.node_def)]


def _parse_skimming(text: str, kind: Any) -> Message | None:
    """Give the library each node as a bare number, then fill the nodes in. None if one went astray."""
    skimmed: list[re.Match[str]] = []

    def stand_in(match: re.Match[str]) -> str:
        skimmed.append(match)
        opening = text[match.start() : match.start(2)]
        return f'{opening}name: "{_MARK}{len(skimmed) - 1}"\n'

    message = _library_parse(_NODE.sub(stand_in, text), kind())
    nodes = [node for node in _nodes(message) if node.name.startswith(_MARK)] if skimmed else []
    if len(nodes) != len(skimmed):
        return None
    encoded: dict[str, bytes] = {}
    for node in nodes:
        indent, fields, attrs = skimmed[int(node.name[1:])].groups()
        later_inputs = list(node.input)
        node.name = ""
        del node.input[:]
        for field, value in _PLAIN_FIELD.findall(fields):
            if field == "input":
                node.input.append(value)
            else:
                setattr(node, field, value)
        node.input.extend(later_inputs)
        for block in f"\n{attrs}".split(f"\n{indent}  attr {{")[1:]:
            if block not in encoded:
                encoded[block] = _library_parse(f"attr {{{block}", type(node)()).SerializeToString()
            node.MergeFromString(encoded[block])
    return message


def parse_text(text: str, kind: Any, name: str) -> Message:
    """A message of the class `kind`. Fields that a newer TensorFlow added are skipped."""
    text = text.replace("\r\n", "\n")
    try:
        try:
            message = _parse_skimming(text, kind)
        except (text_format.ParseError, IndexError):
            message = None  # only the whole text gives the fault's true line
        return _library_parse(text, kind()) if message is None else message
    except (text_format.ParseError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        reason = reason if len(reason) < 200 else f"{reason[:100]} ... {reason[-100:]}"
        raise InvalidArgumentError(
            f"{name} is truncated or malformed at {reason}; mend that line or copy the file again"
        ) from None
