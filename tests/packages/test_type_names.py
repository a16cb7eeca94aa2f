"""Two types of one name share their inline functions, and neither compiler nor linker says so."""

import re
from collections import defaultdict

from harness import ROOT
from packages import run

DEFINITION = re.compile(r"(?:struct|class|enum|enum class|message) (\w+)(?: final)?(?: : .*)? \{")


def types_in(text: str) -> set[str]:
    """Those that other files could see. It relies on clang-format's layout."""
    types, scopes = set(), []
    # One that only declares a type has no comment at its end.
    for line in re.sub(r"namespace [\w:]+ \{\n.*;\n\}\n", "", text).splitlines():
        if opened := re.match(r"(?:namespace|package) ?([\w:.]*)(?: \{|;)", line):
            scopes.append(opened[1].replace(".", "::"))
        elif line.startswith("}  // namespace"):
            scopes.pop()
        elif (defined := DEFINITION.match(line)) and all(scopes):
            types.add("::".join([*scopes, defined[1]]))
    return types


def test_types_are_found_by_their_full_names():
    hidden = "namespace {\nstruct A {\n};\n}  // namespace\n"
    text = (
        f"namespace a::b {{\n{hidden}class B;\nclass C final : B {{\n}};\n}}  // namespace a::b\n"
    )
    assert types_in(text) == {"a::b::C"}


def test_no_two_files_define_the_same_type():
    listing = 'source "$0" && sources "*.h" "*.cc" "*.cuh" "*.cu" "*.proto"'
    files_of = defaultdict(list)
    for file in run("bash", "-c", listing, ROOT / "scripts/setup.sh").split("\0")[:-1]:
        for name in types_in((ROOT / file).read_text()):
            files_of[name].append(file)
    assert files_of["sortie::Job"] == ["proto/job.proto"]
    assert {name: files for name, files in files_of.items() if len(files) > 1} == {}
