"""What can be shown of TPUs without one."""

import asyncio
import inspect
import json

import jax
import pytest
import ray.util.tpu
import torch
from jax.sharding import AbstractDevice, AbstractMesh

from aviary.cluster.placement import worker_bundles
from aviary.cluster.tpus import reserve_slice
from aviary.config.schema import ModelConfig, TpuSlice
from aviary.engine.runners.jax_runner import JaxDecoder
from aviary.errors import SetupError
from aviary.kernels.interface import BatchLimits
from aviary.kernels.xla.devices import AXIS, Devices
from aviary.kernels.xla.kernels import JaxKernels
from aviary.kernels.xla.program import JaxProgram
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.tensors import TensorStore
from tests.support.manifests import find_all, print_manifest, ray_service

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class ShapesOnly(TensorStore):
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, LlamaConfig

        with torch.device("meta"):
            self.weights = AutoModelForCausalLM.from_config(
                LlamaConfig(**LLAMA_8B), dtype=torch.bfloat16
            ).state_dict()
        self.folder, self.used = folder, set()
        self.shapes = {name: tuple(weight.shape) for name, weight in self.weights.items()}

    def _read(self, name, spans):
        return self.weights[name][spans]

    def close(self):
        pass


class AbsentTpus(Devices):
    def place(self, tensor, axis=None):
        return self.zeros(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), axis)

    def zeros(self, shape, dtype, axis):
        return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype), sharding=self.sharding(axis, shape))


def test_the_step_of_llama_8b_lowers_for_tpus_with_the_ragged_kernel(tmp_path, monkeypatch):
    chips = 4
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    monkeypatch.setattr(Checkpoint, "tensors", ShapesOnly(tmp_path))
    monkeypatch.setattr(JaxProgram, "compile", lambda _: None)
    mesh = AbstractMesh((chips,), (AXIS,), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))
    kernels = JaxKernels(torch.bfloat16, AbsentTpus(mesh, "tpu"))
    kernels.device = "meta"
    decoder = JaxDecoder(tmp_path, kernels)
    decoder.allocate(4096, BatchLimits(2120, 128, 8192))
    program = decoder.program
    arguments = program.constants, program.caches, program.empty_inputs(512)
    step = jax.export.export(program.layers(), platforms=["tpu"])(*arguments)
    assert "tpu_custom_call" in step.mlir_module() and "stablehlo.while" not in step.mlir_module()
    assert (
        step.nr_devices,
        step.mlir_module().count("buffer_donor") + step.mlir_module().count("aliasing_output"),
    ) == (chips, 32)
    kept = jax.tree.unflatten(step.out_tree, step.out_avals)[1]
    kept = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), kept)
    [logits] = jax.export.export(program.head(64), platforms=["tpu"])(program.constants, kept).out_avals
    assert logits.shape == (64, 128256) and kernels.weight_bytes == pytest.approx(16.06e9, rel=0.01)


def on_tpus(version, topology, workers):
    scaling = {"tpu": {"version": version, "topology": topology}, "num_workers": workers}
    return {"engine_config": {"model_id": "owl", "runner": "jax"}, "scaling_config": scaling}


@pytest.mark.parametrize(
    ("version", "topology"),
    [("v6e", "1x1"), ("v6e", "2x4"), ("v6e", "4x4"), ("v5p", "2x2x4"), ("v4", "2x2x1")],
)
def test_a_slice_has_the_hosts_and_chips_that_ray_expects(version, topology):
    hosts, resources = ray.util.tpu.get_tpu_worker_resources(topology, version)
    bundles = worker_bundles(ModelConfig.model_validate(on_tpus(version, topology, hosts)), None)
    assert [bundle["TPU"] for bundle in bundles] == [resources["TPU"]] * hosts
    with pytest.raises(ValueError, match="set num_workers"):
        ModelConfig.model_validate(on_tpus(version, topology, hosts + 1))


def test_a_slice_is_asked_for_in_rays_words_and_a_wait_that_ends_is_explained(monkeypatch):
    """A node that has TPUs makes Ray ask a metadata service, so no real cluster is started."""
    asked = []

    def never_free(*given, **options):
        asked.append(inspect.signature(ray.util.tpu.SlicePlacementGroup).bind(*given, **options).arguments)
        raise TimeoutError

    monkeypatch.setattr(ray.util.tpu, "slice_placement_group", never_free)
    with pytest.raises(SetupError, match="No v5e slice of 4x4 was free within 7 s"):
        asyncio.run(reserve_slice(TpuSlice(version="v5e", topology="4x4"), {"TPU": 4}, 7))
    assert list(asked[0].values()) == ["4x4", "v5litepod", {"TPU": 4}, 7]


def test_kuberay_gets_a_group_of_whole_slices():
    service = ray_service(print_manifest(on_tpus("v6e", "4x4", 4), flags=["--memory-gib", "64"]).stdout)
    [group] = service["rayClusterConfig"]["workerGroupSpecs"]
    assert (group["numOfHosts"], group["replicas"], list(find_all(group, "google.com/tpu"))) == (4, 1, [4, 4])
    assert list(find_all(group, "cloud.google.com/gke-tpu-topology")) == ["4x4"]
    assert list(find_all(group, "image")) == ["aviary:tpu"]
