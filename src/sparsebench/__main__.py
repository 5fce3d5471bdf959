import sys

if not sys.flags.safe_path:  # `python -m` puts the working directory first, where `random.py` would shadow a library
    sys.path.append(sys.path.pop(0))

from sparsebench.cli.main import main

raise SystemExit(main())
