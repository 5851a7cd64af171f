"""A program that calls one function of fatsqsh, in namespaces that its caller is not in.

    call_function.py FILE [ROOT]

FILE holds two pickles: the search path for modules, and the call. It then gets the outcome. With
ROOT, an absolute path in the function begins there, and a relative one at the host's root.
"""

import os
import pickle
import sys


def main(path: str, root: str = "") -> None:
    with open(path, "r+b") as file:
        sys.path[:] = pickle.load(file)
        function, arguments = pickle.load(file)
        file.truncate(file.seek(0))
        try:
            if root:
                os.chdir("/")
                os.chroot(root)
                sys.meta_path.clear()  # or an import could load the image's code
            outcome = function(*arguments)
        except (OSError, ValueError) as error:
            outcome = error
        pickle.dump(outcome, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
