"""Start the wheel's binary as `sortie`. This is outside the package, whose import takes a while."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    package = importlib.util.find_spec("sortie")
    # An editable install has two folders.
    for folder in (package and package.submodule_search_locations) or []:
        binary = os.path.join(folder, "bin", "sortie")
        if os.path.exists(binary):
            os.environ.setdefault("SORTIE_PYTHON", sys.executable)
            # Python ignores these, and the binary would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execv(binary, [binary, *sys.argv[1:]])
    where = f" at {package.origin}" if package and package.origin else ""
    sys.exit(f"sortie: the package{where} has no binary. Check PYTHONPATH, or reinstall it.")
