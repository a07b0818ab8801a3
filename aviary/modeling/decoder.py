"""The decoder that runs every native family, on one rank's shard of the weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits, Kernels, Program
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.group import RankGroup
from aviary.modeling.layers.ends import Ends
from aviary.modeling.layers.layer import Layer
from aviary.modeling.lora.adapter import Adapter
from aviary.modeling.lora.slots import LoraSlots
from aviary.modeling.packed import PackedWeights
from aviary.modeling.pipeline import Stage
from aviary.modeling.reader import Reader
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.sharding import plan_shard
from aviary.modeling.sizes import lay_out_cache
from aviary.modeling.spec import read_spec
from aviary.modeling.unread import refuse_unread
from aviary.modeling.vision.families import Vision
from aviary.modeling.vision.rows import ImageInputs, ImageRows
from aviary.weights.snapshot import Progress


class Decoder:
    """One rank's shard of a decoder-only model.

    The constructor loads the weights. Call `allocate` before the first `forward`.
    """

    _program: Program[Any]
    _shares_cache_parts = True  # Its kernels can keep several layers side by side in a row of the cache.

    def __init__(
        self,
        folder: Path,
        kernels: Kernels[Any],
        init: ModelInit | None = None,
        group: RankGroup | None = None,
        progress: Progress = lambda *_: None,
        adapters: Sequence[Path] = (),
        *,
        heads: tuple[str, ...] = (),
        vision: Vision | None = None,
        packed: PackedWeights | None = None,
        lora_slots: LoraSlots | None = None,
    ) -> None:
        """Load this rank's weights, from the cache of packed weights if possible. No KV cache is made yet.

        `heads` are the name prefixes of output heads' tensors to skip. If there are any, `forward` returns
        hidden states, not logits.
        """
        checkpoint = Checkpoint(folder)
        self.spec = spec = read_spec(checkpoint)
        self.kernels, self._vision, self._softcap = kernels, vision, 0 if heads else spec.logit_softcap
        self._packed, self.lora_slots = packed, lora_slots
        self._group, init = group or RankGroup(), init or ModelInit()
        self._shard = plan_shard(spec, self._group.place)
        self.layout = lay_out_cache(spec, self._group.place, 0, shares_parts=False)
        before, read = kernels.weight_bytes, partial(self._read, checkpoint, init, progress, adapters, heads)
        # LoRA slots are written to, so cannot be cached.
        if packed and kernels.can_keep_packed and not lora_slots:
            settings = kernels.name, init.quantize, init.kv_cache_dtype, self._group.place, heads
            loaded = packed.load([folder, *adapters], settings, [kernels, spec, spec.family], read)
        else:
            loaded = read()
        self.ends, self._layers, size = loaded
        # For a draft head: the layers whose inputs to keep in `tapped`. One past the last means the normed
        # result.
        self.taps: tuple[int, ...] = ()
        kernels.weight_bytes = before + size

    def _read(
        self,
        checkpoint: Checkpoint,
        init: ModelInit,
        progress: Progress,
        adapters: Sequence[Path],
        heads: tuple[str, ...],
    ) -> tuple[Ends | None, dict[int, Layer], int]:
        """Load this rank's weights. Return its embedding and output head, its layers by index, and the bytes.

        Only the first pipeline stage has the embedding and head: others get None. Raise SetupError if the
        checkpoint has a tensor that would affect the output but was not read.
        """
        spec, shard, kernels, before = self.spec, self._shard, self.kernels, self.kernels.weight_bytes
        tensors, family = checkpoint.tensors, spec.family
        reader = Reader(
            tensors,
            [Adapter(adapter_folder, spec) for adapter_folder in adapters],
            spec,
            shard,
            kernels,
            init.weight_bits,
            fp8=init.quantize == "fp8",
            slots=self.lora_slots,
        )
        root = family.root_in(tensors.shapes)
        ends = Ends(reader, root, has_head=not heads) if shard.vocab else None
        layers: dict[int, Layer] = {}
        names = [family.layer.format(index) for index in range(len(spec.layers))]
        if any(name.startswith(f"{root}blocks.0.") for name in tensors.shapes):  # transformers saves Kimi so.
            names = [name.replace("layers", "blocks") for name in names]
        for index in shard.layers:
            layers[index] = Layer(
                reader, root + names[index], index, int8_cache=init.kv_cache_dtype == "int8"
            )
            progress(len(layers), len(shard.layers))
        own, every = tuple(names[shard.layers.start : shard.layers.stop]), tuple(names)

        def is_ours(name: str) -> bool:
            """Return whether this pipeline stage holds a tensor. Stage 0 holds those outside the layers."""
            return name.startswith(own) or bool(shard.vocab and not name.startswith(every))

        unread = (name for name in tensors.shapes.keys() - tensors.used if not reader.is_left_to_others(name))
        refuse_unread(
            checkpoint,
            (name for name in unread if is_ours(name.removeprefix(root)) and not name.startswith(heads)),
        )
        for adapter in reader.adapters:
            adapter.refuse_unread(is_ours)
        tensors.close()
        return ends, layers, kernels.weight_bytes - before

    @property
    def is_whole(self) -> bool:
        """Whether this rank holds the whole model, unsharded."""
        return self._group.place.workers == 1

    @property
    def name(self) -> str:
        """The name of the kernels that run the model."""
        return self.kernels.name

    @property
    def weight_bytes(self) -> int:
        return self.kernels.weight_bytes

    def free_passed_windows(self, context: int) -> None:
        """Set the KV cache layout so that sliding windows shorter than `context` get their own blocks.

        It frees nothing, but lets blocks be freed once they leave the window. Call it before `allocate`.
        """
        self.layout = lay_out_cache(
            self.spec, self._group.place, context, shares_parts=self._shares_cache_parts
        )

    @property
    def block_bytes(self) -> int:
        """The size of one KV block on this rank."""
        return sum(self._pack_block()[1])

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's recurrent (such as Mamba) state, over all of this rank's layers."""
        return sum(layer.state_bytes for layer in self._layers.values())

    def _pack_block(self) -> tuple[list[int], list[int]]:
        """Return each layer's byte offset in a row of its KV cache tensor, and each tensor's row size."""
        sizes = [layer.mixer.cache_bytes if layer.mixer else 0 for layer in self._layers.values()]
        return self.layout.pack(self._shard.layers, sizes)

    def allocate(self, num_blocks: int, capacity: BatchLimits, num_states: int = 1) -> None:
        """Allocate `num_blocks` KV blocks and `num_states` recurrent states, and compile the forward pass.

        `capacity` is the largest batch that `forward` must take.
        """
        starts, part_bytes = self._pack_block()
        self._caches = [self.kernels.reserve(num_blocks, size) for size in part_bytes]
        self._states: list[torch.Tensor] = []
        caches: dict[int, LayerCache] = {}
        places = self.layout.places(self._shard.layers)
        for (index, layer), place, start in zip(self._layers.items(), places, starts, strict=True):
            if layer.state_bytes:
                self._states.append(self.kernels.reserve(num_states, layer.state_bytes))
                caches[index] = LayerCache(self._states[-1], 0)
            elif layer.mixer and place >= 0:
                rows = self._caches[place][:, start : start + layer.mixer.cache_bytes]
                caches[index] = LayerCache(rows, self.layout.layer_groups[index])
            elif (shape := self.spec.layers[index].mixer) and shape.lender is not None:
                caches[index] = caches[shape.lender]
        self._program = self.kernels.new_program(capacity)
        recorder = Recorder(self._program, self.spec, self._group, capacity.positions)
        self._images = self._vision and ImageInputs(recorder, self._vision, capacity, self.kernels.device)
        self._record_layers(recorder, caches)
        self._logits, self._stage = recorder.hidden[:, :0], None
        if self._group.place.stages > 1:
            self._stage = Stage(self._program, recorder.hidden, self._group, self.kernels, capacity)
            recorder = Recorder(
                self._stage.head, self.spec, self._group, capacity.positions, self._stage.results
            )
        if self.ends:
            self._logits = self.ends.record_output(recorder)
        self._program.compile()
        if self._stage and self.ends:
            self._stage.head.compile()

    def _record_layers(self, recorder: Recorder, caches: Mapping[int, LayerCache]) -> None:
        """Add the embedding lookup and this rank's layers to the forward pass that `recorder` builds.

        The hidden states that enter the layers in `self.taps` are copied to `self.tapped`, for a draft head.
        """
        ends, hidden, every = self.ends, recorder.hidden, torch.arange(self.spec.hidden_size)
        inputs = ends.record_input(recorder, self._images) if ends else None
        recorder.keeps_all_rows = len(self.spec.layers) in self.taps
        tapped = {}
        for index, layer in self._layers.items():
            if index in self.taps:
                tapped[index] = recorder.picked(f"tap {index}", hidden, every)
            layer.record(recorder, caches.get(index), inputs)
            if self._images:
                self._images.record_after(index)
        if ends and recorder.keeps_all_rows:
            tapped[len(self.spec.layers)] = last = recorder.picked("last tap", hidden, every)
            recorder.program.normalize(last, ends.norm, len(every))
            recorder.program.keep_output_rows(hidden)
        self.tapped = [tapped[index] for index in self.taps]

    def release(self) -> None:
        """Free the caches and the program that `allocate` made."""
        del self._program, self._caches, self._states, self._logits, self._images, self._stage, self.tapped

    def read_slot(self, number: int, is_state: bool) -> bytes:
        """Return the bytes of KV block `number`, or with `is_state` of that recurrent state, on this rank."""
        rows = [cache[number] for cache in (self._states if is_state else self._caches)]
        return torch.cat(rows).cpu().numpy().tobytes() if rows else b""

    def write_slot(self, number: int, is_state: bool, content: memoryview) -> None:
        """Overwrite KV block `number`, or with `is_state` that recurrent state, with `read_slot`'s bytes."""
        caches = self._states if is_state else self._caches
        sizes = [cache.shape[1] for cache in caches]
        row = torch.from_numpy(np.frombuffer(content, np.int8, sum(sizes)).copy()).to(self.kernels.device)
        for cache, part in zip(caches, row.split(sizes), strict=True):
            cache[number] = part

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Copy KV blocks. `sources` maps each destination block to its source."""
        destinations, origins = torch.tensor([[*sources], [*sources.values()]]).to(self.kernels.device)
        for cache in self._caches:
            cache[destinations] = cache[origins]

    def forward(self, batch: Batch, images: ImageRows | None = None) -> torch.Tensor:
        """Run a batch, writing its KV cache, and return its output rows' logits on the first pipeline stage.

        A model loaded without its head returns hidden states. The next call overwrites the result.
        """
        batch = self._images.load(batch, images) if self._images else batch
        if self._stage:
            self._stage.run(batch, may_cut=not self._images, has_states=self.spec.is_recurrent)
        else:
            self._program.run(batch)
        if self._packed:
            self._packed.check_intact()
        logits = self._logits[: len(batch.output_rows)]
        if cap := self._softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def progress(self) -> int:
        """Return a count of the operations run so far, by which the watchdog detects a hang."""
        return self._program.progress()

    def timings(self) -> dict[str, float]:
        """Return the last forward pass's seconds by kind of operation, if the kernels measure them."""
        return self._program.timings()
