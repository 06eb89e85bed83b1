"""Whoever meets a reason can look it up."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("api", "storage", "transfer", "clone", "installation", "reconcilers", "workers")


def called(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def texts(node, constants):
    """What an expression can be, as far as its literals and named constants tell."""
    match node:
        case ast.Constant(str(text)):
            return {text}
        case ast.Name(name) | ast.Attribute(attr=name):
            return constants.get(name, set())
        case ast.IfExp():
            return texts(node.body, constants) | texts(node.orelse, constants)
        case ast.BoolOp():
            return set().union(*(texts(value, constants) for value in node.values))
    return set()


def reasons_in_source():
    """Whatever is passed as a `reason`, or stands before a message in a tuple."""
    files = (path for package in PACKAGES for path in (ROOT / "cdi_async" / package).rglob("*.py"))
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    constants, positions = defaultdict(set), defaultdict(set)
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name.isupper():
                constants[name].add(text)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                names = [each.arg for each in node.args.args if each.arg != "self"]
                positions[node.name] |= {at for at, name in enumerate(names) if name == "reason"}
            case ast.ClassDef():
                names = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
                positions[node.name] |= {at for at, name in enumerate(names) if name == "reason"}
    positions["Reason"].add(0)
    for node in nodes:
        match node:
            case ast.Call(args=arguments):
                for at in positions[called(node)] & {*range(len(arguments))}:
                    yield from texts(arguments[at], constants)
            case ast.keyword("reason", value):
                yield from texts(value, constants)
            case ast.Tuple([ast.Constant(True), reason, _]) | ast.Return(
                ast.Tuple([reason, ast.JoinedStr() | ast.Constant(str())])
            ):
                yield from texts(reason, constants)


def test_every_reason_is_in_a_table_with_its_remedy():
    reasons = set(reasons_in_source()) - {"", "CopyConfigured"}  # Only its message is ever shown.
    one_of_each_way = {
        "CloneWithoutSource",
        "CloneQueued",
        "ErrCloning",
        "ChecksumError",
        "ComponentNotReady",
        "BadPatch",
        "SelfReference",
        "UnrecognizedProvisioner",
    }
    assert reasons >= one_of_each_way, "The search no longer finds reasons"
    rows = re.findall(r"^\| (.+?) \|.* \w.* \|$", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert reasons - set(re.findall(r"`([^`]+)`", " ".join(rows))) == set()
