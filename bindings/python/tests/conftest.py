import os
import tempfile

# Before torch is imported: the ranks are forked, and share two cores.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CCL_SOCKET_IFNAME": "lo"}
os.environ["TORCHINDUCTOR_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name

import pytest

pytest.register_assert_rewrite("gpu_check", "ranks", "workloads")
