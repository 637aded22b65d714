"""The names that stored pickles of patched models use, where their classes have moved since."""

import sys
import types

from policyhead._hf.patched import PatchedForward
from policyhead._hf.sharing import Sharing
from policyhead._hf.transform import LogitTransform
from policyhead.integrations._trl.head import FusedHead

_NAMES: dict[str, dict[str, type]] = {
    "policyhead.integrations._model": {"Forward": PatchedForward, "PatchedForward": PatchedForward},
    "policyhead.integrations._finish": {"Finish": LogitTransform, "LogitTransform": LogitTransform},
    "policyhead.integrations._sharing": {"Sharing": Sharing},
    "policyhead.integrations._trl": {"FusedHead": FusedHead},
}

for _module, _classes in _NAMES.items():
    vars(sys.modules.setdefault(_module, types.ModuleType(_module))).update(_classes)
