"""Every private name of torch that tpnorm relies on, by subject.

torch may change any of these without notice. `tests/test_torch_internals.py` has a test for each,
so that an upgrade fails there, by name, and not as a wrong gradient somewhere else.
"""

# ruff: noqa: F403
from tpnorm.torch_internals.collectives import *
from tpnorm.torch_internals.cuda import *
from tpnorm.torch_internals.data_parallel import *
from tpnorm.torch_internals.modules import *
from tpnorm.torch_internals.pipelining import *
from tpnorm.torch_internals.sdpa import *
from tpnorm.torch_internals.tensors import *
