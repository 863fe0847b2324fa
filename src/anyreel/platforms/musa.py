"""Moore Threads GPUs."""

from anyreel.platforms.base import Platform
from anyreel.platforms.facts import Capability, Collectives, Properties, Support


class MusaPlatform(Platform):
    name = "musa"
    title = "MUSA"
    device_type = "musa"
    package = "torch_musa"
    build_attribute = "musa"
    install_hint = "For a Moore Threads GPU, install the MUSA toolkit and the torch_musa for your torch."
    visibility_variables = ("MUSA_VISIBLE_DEVICES",)
    toolkit_variables = ("MUSA_HOME",)
    toolkit_default = "/usr/local/musa"
    default_collectives = Collectives(backend="mccl", library="MCCL", library_path="libmccl.so.2")

    def properties(self, index: int) -> Properties:
        raw = self.module.get_device_properties(index)
        return Properties(
            name=raw.name,
            capability=Capability(raw.major, raw.minor),
            unified_memory=bool(raw.is_integrated),
            # The vendor does not say which chips have float64 or complex kernels, so none is assumed to.
            supports=Support(bf16=self.module.is_bf16_supported(), float64=False, complex=False),
        )
