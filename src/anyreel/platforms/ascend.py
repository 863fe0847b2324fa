"""Huawei Ascend NPUs."""

import re
from itertools import pairwise, takewhile

from anyreel.platforms.base import Platform
from anyreel.platforms.facts import Collectives, Properties, Support


class AscendPlatform(Platform):
    name = "ascend"
    title = "Ascend NPU"
    device_type = "npu"
    package = "torch_npu"
    build_attribute = "cann"
    install_hint = "For an Ascend NPU, install CANN, source its set_env.sh, and install the torch_npu for your torch."
    visibility_variables = ("ASCEND_RT_VISIBLE_DEVICES",)
    toolkit_variables = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
    toolkit_default = "/usr/local/Ascend/ascend-toolkit/latest"
    driver_version_file = "/usr/local/Ascend/driver/version.info"
    default_collectives = Collectives(backend="hccl", library="HCCL", library_path="libhccl.so")
    ray_resource = "NPU"

    def parse_visibility(self, value: str) -> list[str] | None:
        """The list ends at any character but a digit or a comma, and hides everything unless it ascends."""
        ids = [int(entry) for entry in takewhile(bool, re.split(r"[^0-9,]", value)[0].split(","))]
        return list(map(str, ids)) if all(a < b for a, b in pairwise(ids)) else []

    def properties(self, index: int) -> Properties:
        supports = Support(bf16=self.module.is_bf16_supported(), float64=False, complex=False)
        return Properties(name=self.module.get_device_name(index), supports=supports)
