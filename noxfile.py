"""`nox` runs every check that needs no root. `nox -l` lists the rest."""

import os
import shutil
import sysconfig
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

# The default tests are bound by CPU, so they spend disk and memory to save it.
THRIFTY = {
    "PYTHONDONTWRITEBYTECODE": None,  # uv compiles nothing, so each program that a test starts would, over again.
    "GOGC": "400",
    "GOMEMLIMIT": "768MiB",
}
PARALLEL = ("--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder")
# Each program that the tests run, and its Debian package.
TEST_PROGRAMS = {
    "bsdtar": "libarchive-tools",
    "nbdkit": "nbdkit",
    "qemu-img": "qemu-utils",
    "unzip": "unzip",
    "zip": "zip",
}


def install(session: nox.Session, *more: str) -> None:
    # The tests' ovirt-imageio has no wheel, and a module in C.
    need_programs(session, {"gcc": "build-essential"})
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        install_packages(session, ["python3-dev"])
    session.install("--editable", ".[dev]", *more)


def need_programs(session: nox.Session, packages: dict[str, str]) -> None:
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        install_packages(session, missing)


def install_packages(session: nox.Session, missing: list[str]) -> None:
    """Install Debian packages if we may; otherwise name them."""
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    allowed = not sudo or (shutil.which("sudo") and os.system("sudo -n true 2>/dev/null") == 0)
    if not (allowed and shutil.which("apt-get")):
        session.error(f"Install these packages (named as in Debian), then run this again: {' '.join(missing)}")
    session.run(*sudo, "apt-get", "update", "-qq", external=True)
    session.run(*sudo, "apt-get", "install", "-qq", "--yes", "--no-install-recommends", *missing, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, strict mypy and import-linter."""
    install(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """The unit tests, and the integration tests on a real API server. Arguments after -- go to pytest."""
    need_programs(session, TEST_PROGRAMS)
    install(session)
    session.run("pytest", *(session.posargs or PARALLEL), env=THRIFTY)


@nox.session
def faults(session: nox.Session) -> None:
    """The controllers under crashes, stale caches and chaos, on a real API server."""
    install(session)
    session.run("pytest", *(session.posargs or (*PARALLEL, "tests/faults")), env=THRIFTY)


# Those that lean most on the dependencies, in ways that the unit tests leave out.
LIBRARY_TESTS = (
    "admin",
    "images/test_formats.py",
    "images/test_http.py",
    "images/test_import_command.py",
    "runtime/test_manager.py",
    "servers/test_apiserver.py",
    "workers/test_upload.py",
)


@nox.session(venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """The unit tests and some others, with the lowest direct dependencies that pyproject.toml allows."""
    need_programs(session, TEST_PROGRAMS)
    install(session)
    # Second, so that no development tool can lift a version again.
    session.install("--upgrade", "--resolution=lowest-direct", "--requirements=pyproject.toml", "--extra=sandbox")
    chosen = (*(f"tests/integration/{each}" for each in LIBRARY_TESTS), "tests/unit")
    # With a cache of its own, the sandbox has to fetch its programs with the lowest py-rattler.
    cache = {"XDG_CACHE_HOME": str(session.cache_dir.absolute() / "lowest")}
    session.run("pytest", *(session.posargs or (*PARALLEL, *chosen)), env=THRIFTY | cache)


conda_session = nox.session(
    python="3.13", venv_backend="micromamba", venv_params=["--override-channels", "--channel=conda-forge"]
)


@conda_session
def newest_python(session: nox.Session) -> None:
    """The unit tests on the newest supported Python, which micromamba fetches from conda-forge."""
    install(session)
    session.run("pytest", *(session.posargs or (*PARALLEL, "tests/unit")), env=THRIFTY)


@conda_session
def workflow(session: nox.Session) -> None:
    """actionlint, on the GitHub Actions workflow."""
    session.conda_install("actionlint", channel="conda-forge")
    session.run("actionlint", "-verbose", ".github/workflows/ci.yml")


@conda_session
def dist(session: nox.Session) -> None:
    """Build the wheel and the chart into dist/, and try them outside the checkout."""
    session.conda_install("kubernetes-helm", channel="conda-forge")
    install(session, "uv")
    shutil.rmtree("dist", ignore_errors=True)
    session.run("hatchling", "build", "--target=wheel")
    session.run("helm", "lint", "--strict", "--kube-version=1.30.0", "charts/cdi-async")
    session.run("helm", "package", "--destination=dist", "charts/cdi-async")
    session.run("pytest", "tests/release", env=THRIFTY)


@nox.session
def e2e(session: nox.Session) -> None:
    """User journeys on a cluster with real kubelets. It needs root; see tests/e2e/README.md."""
    install(session)
    if "CDI_E2E_KUBECONFIG" not in os.environ:
        session.run("tests/e2e/install-tools.sh", external=True)
    session.run("pytest", *(session.posargs or ["tests/e2e", "--durations=10"]))


@nox.session
def soak(session: nox.Session) -> None:
    """The chaos test for a long time, watching memory, tasks and descriptors. After --: the minutes (default 30)."""
    install(session)
    minutes = session.posargs[0] if session.posargs else "30"
    session.run("pytest", "tests/faults/test_chaos.py", "--capture=no", env={"SOAK_MINUTES": minutes})


BENCHMARKS = ("datasources", "scale", "volumes", "images", "downloads", "migration")
NODE_BENCHMARKS = ("install", "imports", "uploads")


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks of docs/performance.md. After --: one's name and its options. Those on a node need root."""
    install(session, "kopf")
    need_programs(session, TEST_PROGRAMS | {"curl": "curl", "nbdcopy": "libnbd-bin", "xz": "xz-utils", "zstd": "zstd"})
    everything = BENCHMARKS + (NODE_BENCHMARKS if os.geteuid() == 0 else ())
    chosen = session.posargs[:1] if session.posargs and not session.posargs[0].startswith("-") else everything
    options = session.posargs[1:] if chosen is not everything else session.posargs
    if unknown := set(chosen) - {*BENCHMARKS, *NODE_BENCHMARKS}:
        session.error(f"There is no benchmark {unknown.pop()}. Choose among {', '.join(BENCHMARKS + NODE_BENCHMARKS)}.")
    if set(chosen) & set(NODE_BENCHMARKS):
        session.run("tests/e2e/install-tools.sh", external=True)
    failed = []
    for name in chosen:
        try:
            session.run("python", "-m", f"benchmarks.{name}", *options)
        except nox.command.CommandFailed:
            failed.append(name)
    if failed:
        session.error(f"These failed, or missed a target: {', '.join(failed)}.")
