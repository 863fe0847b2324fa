"""Attention, dense or sparse, on any device. Names load on first use, so `registry` needs no torch."""

from typing import TYPE_CHECKING

from anyreel.lazy import lazy_names

if TYPE_CHECKING:
    from anyreel.attention.api import attend
    from anyreel.attention.block_sparse import BlockSparse
    from anyreel.attention.bsa import BSA
    from anyreel.attention.call import Call
    from anyreel.attention.context import AttentionContext
    from anyreel.attention.method import Method
    from anyreel.attention.nabla import NABLA
    from anyreel.attention.rainfusion import RainFusion
    from anyreel.attention.registry import build_method, register_method
    from anyreel.attention.sla import SLA
    from anyreel.attention.sta import STA
    from anyreel.attention.svg2 import SVG2
    from anyreel.attention.vmoba import VMoBA
    from anyreel.attention.vsa import VSA
    from anyreel.attention.vsa_h3 import VSAH3

__all__ = [
    "BSA",
    "NABLA",
    "SLA",
    "STA",
    "SVG2",
    "VSA",
    "VSAH3",
    "AttentionContext",
    "BlockSparse",
    "Call",
    "Method",
    "RainFusion",
    "VMoBA",
    "attend",
    "build_method",
    "register_method",
]

# Any other name lives in the module that is its lower case.
_HOMES = {
    "AttentionContext": "context",
    "BlockSparse": "block_sparse",
    "VSAH3": "vsa_h3",
    "attend": "api",
    "build_method": "registry",
    "register_method": "registry",
}

__getattr__ = lazy_names(__name__, {name: name.lower() for name in __all__} | _HOMES)
