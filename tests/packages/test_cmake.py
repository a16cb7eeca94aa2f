"""cmake --install, the .deb, and what CMake says when packages are missing."""

import re
import shutil
from pathlib import Path

import pytest

from harness import BUILD, ROOT, sortie
from packages import VERSION, check_two_ranks, run


def files_under(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def prefix(scratch) -> Path:
    run("cmake", "--install", BUILD, "--prefix", scratch / "installed")
    return (scratch / "installed").rename(scratch / "since moved")


@pytest.fixture(scope="module")
def deb(scratch) -> Path:
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", scratch / "deb", cwd=scratch)
    (path,) = (scratch / "deb").glob("*.deb")
    return path


@pytest.fixture(scope="module")
def unpacked(deb, scratch) -> Path:
    run("dpkg-deb", "--extract", deb, scratch / "unpacked")
    return scratch / "unpacked/usr"


def test_the_installed_command_runs_two_ranks(prefix):
    check_two_ranks(prefix / "bin/sortie")


def test_only_the_public_headers_are_installed(prefix):
    generated = {"sortie/job.pb.h", "sortie/job.proto"}
    assert files_under(prefix / "include") == files_under(ROOT / "include") | generated


def test_another_project_runs_its_own_operators_on_two_ranks(prefix, tmp_path):
    project = shutil.copytree(ROOT / "examples/stream", tmp_path / "project")
    run("cmake", "-S", project, "-B", "built", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert f"{ROOT}/" not in Path("built/build.ninja").read_text()
    run("cmake", "--build", "built")
    Path("numbers").write_text("\n".join(map(str, range(1, 21))))
    with open("numbers") as stdin:
        flags = ["run", project / "job.pbtxt", "--pp", 2]
        ended = sortie(*flags, binary=tmp_path / "built/stream", stdin=stdin).expect(0)
    assert ended.stdout == "10.5\n14.5\n18.5\n"


def test_the_debs_command_runs_two_ranks(unpacked):
    check_two_ranks(unpacked / "bin/sortie")


def test_the_deb_has_the_library_and_completions_where_debian_looks(unpacked, prefix):
    zsh = "share/zsh/{}/_sortie"
    installed = files_under(prefix) - {zsh.format("site-functions")}
    assert files_under(unpacked) == installed | {zsh.format("vendor-completions")}
    for shell, path in [
        ("bash", "share/bash-completion/completions/sortie"),
        ("zsh", zsh.format("vendor-completions")),
        ("fish", "share/fish/vendor_completions.d/sortie.fish"),
    ]:
        assert (unpacked / path).read_text() == sortie("completion", shell).expect(0).stdout


def test_the_deb_depends_on_what_its_command_loads(deb, unpacked):
    assert run("dpkg-deb", "--field", deb, "Version").strip() == VERSION
    depends = {item.split()[0] for item in run("dpkg-deb", "--field", deb, "Depends").split(",")}
    assert not [package for package in depends if package.endswith("-dev")]
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "-p", unpacked / "bin/sortie"))
    provided = {Path(path).name for path in run("dpkg-query", "--listfiles", *depends).split()}
    assert {*needed, "libopenblas.so.0"} <= provided
    run("apt-get", "install", "--simulate", "--no-install-recommends", deb)


def packages_asked_for(*options: str, env: dict | None = None) -> set[str]:
    configure = ["cmake", "-S", ROOT, "-B", "built", "-G", "Ninja", *options]
    output = run(*configure, env=env, succeeds=False)
    assert output.count("CMake Error") == 1, output
    (line,) = re.findall(r"sudo apt-get install (.*)", output)
    return set(line.split())


def test_all_missing_packages_are_named_at_once():
    listed = run(
        "bash", "-c", 'source "$0" && echo ${build_packages[@]}', ROOT / "scripts/setup.sh"
    )
    libraries = {package for package in listed.split() if package.endswith("-dev")}
    hidden = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "PACKAGE")]
    assert packages_asked_for(f"-DCMAKE_FIND_ROOT_PATH={Path.cwd()}", *hidden) >= libraries


def test_a_missing_compiler_is_named_with_them():
    assert {"g++", "libprotobuf-dev"} <= packages_asked_for(env={"CXX": "no-such-compiler"})


def test_unsuitable_versions_are_named_with_the_right_ones(tmp_path):
    (tmp_path / "hwy-config.cmake").write_text("set(hwy_VERSION 0.15.0)\n")
    (tmp_path / "caf").mkdir()
    (tmp_path / "caf/config.hpp").write_text("#define CAF_VERSION 1905\n")
    options = [f"-Dhwy_DIR={tmp_path}", f"-DCAF_INCLUDE_DIR={tmp_path}", "-DSORTIE_CUDA=OFF"]
    output = run("cmake", "-S", ROOT, "-B", "built", "-G", "Ninja", *options, succeeds=False)
    assert "hwy is 0.15.0, and must be 1.0.3 or later" in output
    assert f"CAF in {tmp_path} is not 0.17" in output
