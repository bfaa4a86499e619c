"""A strict second device, "sim". Its tensors are plain `torch.Tensor`s, whose memory is the CPU's.

It raises where CUDA would, runs backward passes on a device thread, has an autocast, and notes each host sync.
`install()` cannot be undone, and must come before the process's first backward pass.
"""

import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "sim"
aten = torch.ops.aten

syncs = []
"""The place and the kind of each call in which the host would have waited for a GPU."""

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_", "index_put", "_unsafe_index"}
_READ_BY_THE_HOST = {"_local_scalar_dense", "equal"}
_SIZED_BY_THE_DATA = {"nonzero", "masked_select", "unique_dim", "_unique2", "_unique", "bincount"}
_AUTOCAST_NARROWS = ("linear", "mm", "bmm", "addmm", "baddbmm", "matmul", "scaled_dot_product_attention")
_AUTOCAST_WIDENS = ("exp", "expm1", "log", "log1p", "rsqrt", "pow.Tensor_Scalar", "layer_norm", "logsumexp", "softplus")
_NOT_CALLERS = (__file__, str(Path(torch.__file__).parent))
_libraries = []  # a library's kernels last only as long as it does


def is_on_device(tensor):
    return tensor.device.type == NAME


def _note_sync(kind):
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    callers = (f"{Path(file).name}:{line}" for file, line in places if not file.startswith(_NOT_CALLERS))
    syncs.append(f"{next(callers, 'backward')} {kind}")


# Memory


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    return storage


def _host_storage(storage):
    return getattr(storage, "host", torch.UntypedStorage(0))


def _set_storage(tensor, storage, offset=0, size=None, stride=()):
    size = (storage.nbytes() // tensor.element_size(),) if size is None else size
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, offset, size, stride)


def _point(tensor, storage, like):
    _set_storage(tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _device_view(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), _device_storage(host.untyped_storage()), host)


def _host_view(tensor):
    if not is_on_device(tensor):
        return tensor
    if (host := getattr(tensor.untyped_storage(), "host", None)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().is_page_locked = True
    return pinned


def _copy_from(source, target, non_blocking=False):
    if is_on_device(source) != is_on_device(target):
        # CUDA only queues a non-blocking copy from pinned memory. A cast or a gather may go through pageable memory.
        is_pinned = hasattr(source.untyped_storage(), "is_page_locked")
        if not (non_blocking and is_pinned and source.dtype == target.dtype and source.is_contiguous()):
            _note_sync("copy to the device" if is_on_device(target) else "copy to the host")
    _host_view(target).copy_(_host_view(source))
    return target


# Kernels


def _map_tensors(function, value):
    """Several times as fast as torch's `tree_map_only`, which would take most of a run."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _map_tensors(function, each) for name, each in value.items()}
    return value


def _check_places(op, name, args, kwargs):
    def require_on_device(tensor, may_be_scalar=True):
        if not is_on_device(tensor) and not (may_be_scalar and tensor.ndim == 0):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu! ({op})")

    for schema, value in zip(op._schema.arguments, args, strict=False):
        if schema.alias_info and schema.alias_info.is_write and isinstance(value, torch.Tensor):
            require_on_device(value, may_be_scalar=False)
    if name in _TAKE_HOST_INDICES:
        require_on_device(args[0], may_be_scalar=False)
        for index in args[1]:
            if index is not None and not is_on_device(index):
                _note_sync("index from the host")
            elif index is not None and index.dtype == torch.bool:
                _note_sync("boolean index")
        args = args[2:]
    _map_tensors(require_on_device, (args[:5] if name.startswith("_fused_adam") else args, kwargs))


def _run_on_host(op, name, /, *args, **kwargs):
    if name in _VIEWS:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    _check_places(op, name, args, kwargs)
    if name in _READ_BY_THE_HOST or name in _SIZED_BY_THE_DATA:
        _note_sync(name)
    if name.startswith("bitwise_") and len(args) > 1 and isinstance(args[1], int):  # a wrapped number arrives bare
        args = (args[0], torch.tensor(args[1]), *args[2:])
    given = {}

    def lend(tensor):
        host = _host_view(tensor)
        given[id(host)] = tensor, host, (host.data_ptr(), host.shape, host.stride())
        return host

    args, kwargs = _map_tensors(lend, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    with torch._C._DisableAutocast():
        result = op(*args, **kwargs)
    for tensor, host, layout in given.values():
        if (host.data_ptr(), host.shape, host.stride()) != layout and is_on_device(tensor):  # resized
            has_moved = host.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
            _point(tensor, _device_storage(host.untyped_storage()) if has_moved else tensor.untyped_storage(), host)
    return _map_tensors(lambda host: given[id(host)][0] if id(host) in given else _device_view(host), result)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if dropout_p:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if attn_mask is not None and attn_mask.dtype != query.dtype:  # CUDA's kernel is stricter than the CPU's
        raise RuntimeError(f"invalid dtype for bias - should match query's dtype: {attn_mask.dtype}, {query.dtype}")
    inputs = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(*inputs, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _autocast(op, dtype, /, *args, **kwargs):
    def cast(tensor):
        is_eligible = is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = _map_tensors(cast, (args, kwargs))
        return op(*args, **kwargs)


# Registration


class _DeviceModule(_DummyBackendModule):
    """`torch.sim`. Its random numbers come from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, _):
        return nullcontext()

    def synchronize(self, device=None):
        _note_sync("synchronize")

    def empty_cache(self):
        pass


def install():
    module = _DeviceModule()
    _setup_privateuseone_for_python_backend(NAME, module)
    _register_kernels()
    torch.accelerator.synchronize = module.synchronize
    # A backend written in Python has no allocators, which pinning, `deepcopy` and `torch.save` would use.
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.Tensor.pin_memory = _pin_memory
    clone, cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
    torch.UntypedStorage.clone = lambda s: _device_storage(clone(_host_storage(s))) if is_on_device(s) else clone(s)
    torch.UntypedStorage.cpu = lambda s: clone(_host_storage(s)) if is_on_device(s) else cpu(s)
    torch.serialization.register_package(
        1,
        lambda storage: f"{NAME}:0" if is_on_device(storage) else None,
        lambda storage, location: _device_storage(storage) if location.startswith(NAME) else None,
    )


def _register_kernels():
    def operator(name):
        base, _, overload = name.partition(".")
        return getattr(getattr(aten, base), overload or "default")

    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallbacks])
    kernels = {
        "_copy_from": _copy_from,
        "set_.source_Storage": _set_storage,
        "set_.source_Storage_storage_offset": _set_storage,
        "set_.source_Tensor": lambda tensor, source: _point(tensor, source.untyped_storage(), source),
        "scaled_dot_product_attention": _attention,
    }
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, name = full_name.partition("::")
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CompositeImplicitAutograd")
        if space == "aten" and not is_composite and name not in ("copy_", "_fused_sdp_choice"):
            kernels.setdefault(name, partial(_run_on_host, operator(name), name.partition(".")[0]))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_AUTOCAST_NARROWS, None), (_AUTOCAST_WIDENS, torch.float32)):
        for name in names:
            library.impl(name, partial(_autocast, operator(name), dtype), "AutocastPrivateUse1")
