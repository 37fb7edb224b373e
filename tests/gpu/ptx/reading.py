"""Reads the PTX that LLVM prints, and finds its loops again."""

import re
from typing import NamedTuple

_STATEMENT = re.compile(r"(?:([$\w]+):(?!:))|(?:@(!?)(%p\d+)\s+)?([\w.][\w.:]*)\s*([^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.[bu](\d+) (\w+)\[(\d+)\](?: = \{([^}]*)\})?;")


class Place(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    opcode: str
    operands: list  # Each is a name, the bits of a number, a `Place`, or a list of the first two.


class Block:
    """It ends with its jumps, of which a thread takes the first whose condition holds. Without one, it has ended."""

    def __init__(self):
        self.instructions, self.jumps = [], []  # Each jump is (predicate or None, whether negated, block or None).

    @property
    def successors(self):
        return [target for _, _, target in self.jumps if target]


class Loop(NamedTuple):
    blocks: frozenset
    body: list  # Blocks and loops, in an order that only the jumps back to the first go against.


class Kernel:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        head = re.search(r"\.entry (\w+)\(([^)]*)\)([^{]*)\{", text)
        self.name, self.parameters = head[1], re.findall(r"(\w+)\s*(?:,|$)", head[2].strip())
        self.target = re.search(r"\.target (\w+)", text)[1]
        self.most_threads = int(bound[1]) if (bound := re.search(r"\.maxntid (\d+)", head[3])) else 1024
        self.tables = {name: _table(int(bits), int(count), items) for bits, name, count, items in _TABLE.findall(text)}
        self.awaits_earlier_kernels = "griddepcontrol.wait" in text
        body = text[head.end() :]
        self.register_bits = {name: int(bits or 1) for bits, name in re.findall(r"\.reg \.\D+(\d*)\s+(%\w+)<", body)}
        self.entry = _blocks(re.sub(r"\btmp\b", "_", body))
        self.body = _nest(_forward_order(self.entry))


def _table(bits, count, items):
    data = b"".join((int(each) % 2**bits).to_bytes(bits // 8, "little") for each in re.findall(r"-?\d+", items))
    return data.ljust(count * bits // 8, b"\0")


def _operand(text):
    if text[0] == "{":
        return [_operand(each.strip()) for each in text[1:-1].split(",")]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Place(base, int(offset or 0))
    if re.fullmatch(r"0[fd][0-9A-F]+", text):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) if re.match(r"-?\d", text) else text


def _blocks(body):
    """Returns the first."""
    labelled = {label: Block() for label in re.findall(r"^([$\w]+):", body, re.MULTILINE)}
    first = block = Block()
    for label, negated, predicate, opcode, operands in _STATEMENT.findall(body):
        if label:
            block.jumps.append((None, False, labelled[label]))
            block = labelled[label]
        elif opcode in ("bra", "bra.uni", "ret", "exit"):
            following = Block()
            block.jumps.append((predicate or None, bool(negated), labelled[operands] if operands else None))
            block.jumps += [(None, False, following)] * bool(predicate)
            block = following
        elif not opcode.startswith("."):
            assert not predicate, f"a predicated {opcode} is not emulated"
            block.instructions.append(Instruction(opcode, [_operand(x.strip()) for x in _OPERAND.findall(operands)]))
    return first


def _forward_order(entry):
    """Reverse postorder."""
    order, seen, path = [], {entry}, [(entry, iter(entry.successors))]
    while path:
        if following := next((each for each in path[-1][1] if each not in seen), None):
            seen.add(following)
            path.append((following, iter(following.successors)))
        else:
            order.append(path.pop()[0])
    return order[::-1]


def _nest(order):
    """Threads that leave a loop early then wait for the others, as they do on a GPU before a barrier."""
    predecessors, nested = {block: [] for block in order}, []
    for block in order:
        for successor in block.successors:
            predecessors.get(successor, []).append(block)
    placed = set()
    for head in order:
        if head in placed:
            continue
        members, pending = set(), [head]
        while pending:
            found = set(predecessors[pending.pop()]) - members - placed
            members |= found
            pending += found
        rest = [block for block in order if block in members and block is not head]
        nested.append(Loop(frozenset(members), [head, *_nest(rest)]) if members else head)
        placed |= {head, *members}
    return nested
