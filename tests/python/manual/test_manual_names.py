"""The references have every public name, flag, option and variable, and no other."""

import ast
import dataclasses
import inspect
import re
import typing

import pytest
from pages import prose, rows, spans

import gradwire
from folders import CHECKOUT
from fresh_python import python
from gradwire import autograd, nn, optim, rpc

MODULES = {
    "gradwire": gradwire,
    "rpc": rpc,
    "rpc.functions": rpc.functions,
    "autograd": autograd,
    "gradwire.nn": nn,
    "gradwire.optim": optim,
}
CLASSES = [rpc.RRef, rpc.Options, nn.RemoteModule, optim.DistributedOptimizer]


def entries(title):
    return [span for row in rows(title) for span in spans(row[0])]


def words_in_spans(*pages):
    return {word for page in pages for word in re.findall(r"\w+", " ".join(spans(prose(page))))}


def signature(function):
    """As the manual writes it: without `self` and annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return inspect.Signature(bare)


def check_entries(title, owner):
    """Returns the names, once it is clear that each stands once and has its true signature."""
    names = []
    for entry in entries(title):
        name, bracket, parameters = entry.partition("(")
        names.append(name)
        if bracket:
            written = eval(f"lambda {parameters.removesuffix(')')}: None")
            assert signature(written) == signature(getattr(owner, name)), entry
    assert len(names) == len(set(names))
    return set(names)


@pytest.mark.parametrize("name", MODULES)
def test_each_name_of_a_module_has_one_entry(name):
    module = MODULES[name]
    assert check_entries(f"Name in `{name}`", module) - {"__version__"} == set(module.__all__)


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_each_member_of_a_class_has_one_entry(kind):
    own = {name for name in [*vars(kind), *inspect.get_annotations(kind)] if name[0] != "_"}
    from_torch = {name for base in kind.__mro__[1:] for name in vars(base)}
    assert own - from_torch <= check_entries(f"Member of `{kind.__name__}`", kind) <= own


def test_the_options_have_the_defaults_that_it_gives():
    given = {
        spans(name)[0]: ast.literal_eval(spans(default)[0])
        for name, default, _ in rows("Member of `Options`")
        if default
    }
    assert given == dataclasses.asdict(rpc.Options())


def fields_of(kind):
    if not dataclasses.is_dataclass(kind):
        return {name for inner in typing.get_args(kind) for name in fields_of(inner)}
    public = [field for field in dataclasses.fields(kind) if field.name[0] != "_"]
    return {name for field in public for name in {field.name, *fields_of(field.type)}}


def test_each_field_of_the_status_is_named():
    fields = fields_of(inspect.signature(gradwire.status).return_annotation)
    assert "bytes_sent" in fields
    assert fields <= words_in_spans("observing.md")


def test_each_member_of_a_placement_is_named():
    members = {*fields_of(gradwire.Placement), *vars(gradwire.Placement)}
    assert {name for name in members if name[0] != "_"} <= words_in_spans("python.md")


def help_of(*command):
    return python("-m", "gradwire", *command, "--help")[0]


def test_each_flag_of_each_command_has_one_entry():
    commands = re.search(r"\{(.*?)\}", help_of())[1].split(",")
    sections = re.findall(r"^## `gradwire (\w+)`", prose("cli.md"), re.MULTILINE)
    assert sorted(sections) == sorted(commands)
    for command in [[], *([each] for each in commands)]:
        flags = re.findall(r"^  (--[\w-]+)", help_of(*command), re.MULTILINE)
        title = f"Flag of `{' '.join(['gradwire', *command])}`"
        assert sorted(entry.split()[0] for entry in entries(title)) == sorted(flags)


def variables_in_the_sources():
    """The names on the lines that read or set the environment."""
    found = set()
    for path in [*CHECKOUT.glob("src/**/*.cpp"), *CHECKOUT.glob("python/**/*.py")]:
        for line in path.read_text().splitlines():
            if re.search(r"environ|getenv|variable|VARIABLE = ", line):
                found.update(re.findall(r"""["']([A-Z][A-Z_]+[A-Z])["']""", line))
            if "ucx" in path.parts:
                found.update(f"UCX_{name}" for name in re.findall(r'unset\("(\w+)"\)', line))
    return found


def test_each_environment_variable_has_one_entry():
    assert sorted(entries("Variable")) == sorted(variables_in_the_sources())


def names_in_header(path):
    """Goes by the indentation that clang-format keeps."""
    flags = re.MULTILINE | re.DOTALL
    text = re.sub(
        r"^namespace detail \{.*?^\}  // namespace detail", "", path.read_text(), flags=flags
    )
    text = re.sub(r"^ private:.*?(?=^\};)", "", text, flags=flags)
    text = re.sub(r"//.*", "", text)
    names = set(re.findall(r"\bk[A-Z]\w+", text))
    names.update(re.findall(r"(?:class|struct) (?:GRADWIRE_API )?(\w+)[^;(>]*\{", text))
    indent = ""
    for line in text.splitlines():
        if re.match(r"(?:requires .*)?(?:class|struct) [^;]*\{$", line):
            indent = "  "
        elif line == "};":
            indent = ""
        elif not re.match(r" *(class|template|requires|using \w+::)\b|.*\boperator\b", line):
            names.update(re.findall(rf"^{indent}(?=[a-zA-Z]).*?(\w+)(?:\(| = |;)", line))
    return names


def test_each_name_in_the_cpp_headers_is_named():
    names = {
        name for path in CHECKOUT.glob("include/gradwire/*.h") for name in names_in_header(path)
    }
    assert {"Worker", "make_refs", "from_value", "Timeout", "join_timeout", "kTcp"} <= names
    assert names - words_in_spans("cpp.md", "options.md", "observing.md") == set()
