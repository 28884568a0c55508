"""CUDA graphs for CPU tensors. On a GPU, `graphs()` leaves torch's own in place.

A capture notes each op once, refuses to read a value on the host, and takes back what it wrote to older tensors.
A replay runs no Python of the code that was captured: only those ops, on the same buffers.
moekit's registered ops count as one op each. test_host_syncs.py looks inside them.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moekit import torch_internals
from moekit.kernels import eager
from tests.ranks import device

aten = torch.ops.aten
_capturing = []  # the graph, while there is one


class HostRead(RuntimeError):
    pass


class RecordedGraph(TorchDispatchMode):
    def __init__(self, **_):
        super().__init__()
        self.ops = []
        self.inside_op = False
        self._born = set()  # the storages that the capture has made
        self._overwritten = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _needs_the_host(op, args):
            raise HostRead(f"{op} needs the host during a capture")
        self._note_writes(op, args, kwargs)
        self.inside_op = True
        try:
            result = _finished(op(*args, **kwargs))
            if not op.is_view and _tensors(args, kwargs, result):
                self._born |= _storages(result) - _storages(args, kwargs)
                self.ops.append(
                    (
                        op,
                        torch_internals.current_graph_task_id(),
                        *tree_map_only(torch.Tensor, _buffer, (args, kwargs, result)),
                    )
                )
        finally:
            self.inside_op = False
        return result

    def _note_writes(self, op, args, kwargs):
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        for tensor in _tensors(written, args[:1] if op.namespace == "c10d" else ()):
            storage = tensor.untyped_storage()
            if storage._cdata not in self._born and storage._cdata not in self._overwritten:
                self._overwritten[storage._cdata] = storage, storage.clone()

    def take_back_writes(self):
        for storage, before in self._overwritten.values():
            storage.copy_(before)

    @torch.no_grad()
    def replay(self):
        for op, task, args, kwargs, result in self.ops:
            # The ops that count ask whether they are in a backward pass, and a kernel keeps the capture's answer.
            with patch.object(torch_internals, "current_graph_task_id", lambda task=task: task):
                fresh = _finished(op(*args, **kwargs))
            for old, new in zip(_tensors(result), _tensors(fresh), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def register_generator_state(self, generator):
        pass

    def reset(self):
        self.ops = []


def _needs_the_host(op, args):
    if op is aten.index_put_.default and len(args[1]) == 1 and args[2].ndim == 0:  # torch makes it a `masked_fill_`
        return False
    if op in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    if op is aten.lift_fresh.default:  # an upload
        return args[0].ndim > 0
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _storages(*values):
    return {each.untyped_storage()._cdata for each in _tensors(*values)}


def _buffer(tensor):
    """The memory that `tensor` has now, whatever becomes of the tensor."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _finished(result):
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            dist.Work.unbox(each).wait()
    return result


@contextmanager
def _capture(graph, *args, **kwargs):
    def refusing(name):
        method = getattr(torch.Tensor, name)

        def read(*args, **kwargs):
            if not graph.inside_op:
                raise HostRead(f"Tensor.{name} reads on the host during a capture")
            return method(*args, **kwargs)

        return patch.object(torch.Tensor, name, read)

    # Code that asks gets the answer of a GPU, and so takes no shortcut that is only for the host's own tensors.
    is_cpu = patch.object(torch.Tensor, "is_cpu", property(lambda tensor: graph.inside_op))
    _capturing.append(graph)
    try:
        with refusing("tolist"), refusing("numpy"), is_cpu, graph:
            yield
    finally:
        _capturing.pop()
        graph.take_back_writes()


class _Stream:
    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, *args):
        return self

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


@contextmanager
def graphs():
    with ExitStack() as stack:
        if device().type == "cpu":
            nothing = dict.fromkeys(("synchronize", "graph_pool_handle", "set_stream"), lambda *args: None)
            streams = {"Stream": _Stream, "current_stream": _Stream, "stream": nullcontext}
            capturing = {"is_current_stream_capturing": lambda: bool(_capturing)}
            stack.enter_context(
                patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, graph=_capture, **nothing | streams | capturing)
            )
            stack.enter_context(patch.object(eager, "is_capturing", lambda device: bool(_capturing)))
        yield


@contextmanager
def megatron_graphs():
    """`graphs()`, and what Megatron's own manager asks of CUDA's allocator and generators. It forgets its graphs."""
    from megatron.core import full_cuda_graph
    from megatron.core.tensor_parallel import get_cuda_rng_tracker, model_parallel_cuda_manual_seed
    from megatron.core.transformer import cuda_graphs

    with graphs(), ExitStack() as stack:
        if device().type == "cpu":
            pools = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")
            stack.enter_context(patch.multiple(torch._C, create=True, **dict.fromkeys(pools, lambda *args: None)))
            no_gpu = {"memory_stats": lambda: defaultdict(int), "get_device_capability": lambda: (10, 0)}
            stack.enter_context(patch.multiple(torch.cuda, **no_gpu))
            no_streams = {"is_inference_rng_tracker": True, "fork": lambda *args: nullcontext()}
            stack.enter_context(patch.multiple(get_cuda_rng_tracker(), **no_streams))
            no_generators = {"get_all_rng_states": dict, "cudagraph_needs_generator_registration": bool}
            no_generators["prime_cuda_rng_states_for_graph_capture"] = bool
            for module in (cuda_graphs, full_cuda_graph):
                stack.enter_context(patch.multiple(module, create=True, **no_generators))
        else:
            model_parallel_cuda_manual_seed(0, use_cudagraphable_rng=True, force_reset_rng=True)
            stack.callback(model_parallel_cuda_manual_seed, 0, force_reset_rng=True)
        wrapper = full_cuda_graph.FullCudaGraphWrapper
        for state in (wrapper.curr_iteration, wrapper.cuda_graph, wrapper.result):
            stack.enter_context(patch.dict(state))
        stack.enter_context(patch.dict(full_cuda_graph.StaticBufferLoader.static_buffers, training=[]))
        stack.callback(cuda_graphs.delete_cuda_graphs)
        yield
