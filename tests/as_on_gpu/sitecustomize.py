"""Python imports this at its start, in a command that got `tests.as_on_gpu.variables`."""

import atexit
import json
import os

if "RANK" in os.environ:  # A launcher has no need of torch.
    from ofax.common.console import configure

    configure()

    from tests.as_on_gpu import as_on_gpu

    _for_good = as_on_gpu(json.loads(os.environ["AS_ON_GPU"])[int(os.environ["RANK"])])
    _for_good.__enter__()
    atexit.register(_for_good.__exit__, None, None, None)
