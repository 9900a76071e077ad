"""What we add to vLLM's workers, through `--worker-extension-cls`. It is imported before their model loads."""

import hashlib
from typing import Any

from vllm.platforms import current_platform

from grpo_core.rollout.vllm.checksums import raw_bytes

if current_platform.is_cpu():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    # oneDNN keeps a packed copy of each weight, which no checksum sees, and a sync leaves a tied head's copy stale.
    _custom_ops._supports_onednn = False
    # Under torchrun, all runs on a machine would give their shared memory one name. gloo takes its place.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


class Extension:
    def adapter_checksums(self: Any, rank: str) -> dict[str, str]:
        """vLLM's own checksums leave adapters out, as they are not parameters."""
        prefix, digests = self._weight_checksum_prefix(), {}
        for name, layer in self.get_model().named_modules():
            if isinstance(getattr(layer, "lora_a_stacked", None), tuple):
                for index, (down, up) in enumerate(zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)):
                    for factor, tensor in (("A", down[0, 0, : int(rank)]), ("B", up[0, 0, :, : int(rank)])):
                        if tensor.any():
                            key = f"{prefix}{name}.lora_{factor}.{index}"
                            digests[key] = hashlib.sha256(raw_bytes(tensor)).hexdigest()
        return digests
